"""Descriptions of seeded inputs, from which a case draws its arrays."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kernport.backend import FALLBACK
from kernport.conformance.guards import Layout
from kernport.devices import Array
from kernport.dtypes import as_dtype
from kernport.formats import WRITABLE, find_format
from kernport.operations.quantization import dequantize, quantize
from kernport.routing import using
from kernport.views import Shape
from kernport.weights import Weights


@dataclass(frozen=True)
class Input:
    """Normal values, unless `values(rng, shape)` gives others."""

    shape: Shape
    dtype: str = "float32"
    layout: Layout = "dense"
    values: Callable[[np.random.Generator, Shape], Any] | None = field(default=None, repr=False)
    #: A format in which to pass the values as `Weights`.
    format: str | None = None

    def draw(self, rng: np.random.Generator) -> Array:
        values = self.values(rng, self.shape) if self.values else rng.standard_normal(self.shape)
        return np.broadcast_to(values, self.shape).astype(as_dtype(self.dtype))

    def draw_weights(self, rng: np.random.Generator) -> Weights:
        """For a format that cannot be written: random bytes, with small, finite scales."""
        format, (rows, columns) = find_format(str(self.format)), self.shape
        if format.name == "i8":
            return Weights("i8", (rows, columns), self.draw(rng))
        if format.encode or format.name in WRITABLE:
            with using(FALLBACK):
                return quantize(self.draw(rng), format.name)
        blocks = rng.integers(0, 256, (256, format.block_bytes), np.uint8)
        sizes = abs(dequantize(Weights(format.name, (len(blocks), format.block), blocks))).max(1)
        usual = blocks[(sizes > 0.01) & (sizes < 1)]
        return Weights(
            format.name, (rows, columns), rng.choice(usual, rows * columns // format.block)
        )

    def __str__(self) -> str:
        layout = "" if self.layout == "dense" else f" {self.layout}"
        return f"{self.format or self.dtype}[{'x'.join(map(str, self.shape))}{layout}]"


def floats(*shape: int, dtype: str = "float32", layout: Any = "dense", scale: float = 1) -> Input:
    return Input(shape, dtype, layout, lambda rng, shape: rng.standard_normal(shape) * scale)


def weights(rows: int, columns: int, format: str) -> Input:
    return Input((rows, columns), format=format)


def integers(*shape: int, start: int = 0, stop: int, dtype: str = "int64") -> Input:
    return Input(shape, dtype, values=lambda rng, shape: rng.integers(start, stop, shape))


def given(values: Any, dtype: str = "float32", format: str | None = None) -> Input:
    return Input(np.shape(values), dtype, values=lambda *_: values, format=format)


def planted(base: Input, index: Any, value: float) -> Input:
    """The same input, but for one value at an index."""

    def values(rng: np.random.Generator, _: Shape) -> Array:
        drawn = base.draw(rng)
        drawn[index] = value
        return drawn

    return Input(base.shape, base.dtype, base.layout, values, base.format)
