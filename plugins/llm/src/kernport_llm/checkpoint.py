"""A model as its files describe it, in the same terms whatever their format."""

from collections.abc import Callable, Iterator, Mapping
from contextvars import Context
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

import kernport as kp
from kernport_llm.config import Config
from kernport_llm.writing.mixes import Mix, find_mix

if TYPE_CHECKING:
    from kernport_llm.families import Network
    from kernport_llm.text.tokenizer import Tokenizer

_SLAB = 1 << 20  # weights; all of a large matrix in float32 could take gigabytes


@dataclass(frozen=True)
class Tensor:
    """A tensor that is still in its file."""

    name: str  # as the file spells it
    format: str
    shape: tuple[int, ...]
    data: memoryview
    release: Callable[[], None]


class Tensors:
    """Hands out each tensor once, by its GGUF name, so that none can go unnoticed."""

    def __init__(self, path: Path, tensors: Mapping[str, Tensor]) -> None:
        self.path = path
        self._all, self._left = dict(tensors), dict(tensors)
        self.mix: Mix | None = None  # the formats to convert matrices to
        self._layers = 0

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def listing(self) -> list[Tensor]:
        """Every tensor as it is stored, whether or not it has been handed out."""
        return list(self._all.values())

    @property
    def nbytes(self) -> int:
        return sum(tensor.data.nbytes for tensor in self._all.values())

    def quantize(self, mix: Mix, layers: int) -> None:
        """Convert the matrices that are handed out from now on."""
        self.mix, self._layers = mix, layers

    def formats(self) -> list[tuple[str, tuple[int, ...]]]:
        """The format that each tensor will have if it is taken for a matrix, and its shape."""
        return [
            (self._format(name, tensor, tensor.shape[-1]), tensor.shape)
            for name, tensor in self._all.items()
            if tensor.shape
        ]

    def shape(self, name: str) -> tuple[int, ...]:
        return self._find(name).shape

    def stored(self, name: str, rows: int, columns: int) -> kp.Weights:
        """A matrix in its stored format, whatever the mix."""
        return _in_place(self._take(name, (rows, columns)))

    def matrix(self, name: str, rows: int, columns: int, transposed: bool = False) -> kp.Weights:
        """A matrix to multiply by. A `transposed` one is stored as (columns, rows)."""
        tensor = self._take(name, (columns, rows) if transposed else (rows, columns))
        return self._converted(name, tensor, transposed)

    def matrices(self, name: str, count: int, rows: int, columns: int) -> list[kp.Weights]:
        """Matrices that are stacked in one tensor."""
        stack = self._take(name, (count, rows, columns))
        size = stack.data.nbytes // count
        parts = (stack.data[index * size :][:size] for index in range(count))
        shape = rows, columns
        return [self._converted(name, replace(stack, shape=shape, data=part)) for part in parts]

    def table(self, name: str, rows: int, columns: int) -> kp.Weights:
        """A matrix to look rows up in, which needs its bytes even after a backend has packed it."""
        tensor = self._take(name, (rows, columns))
        if self._format(name, tensor, columns) == tensor.format:
            return _in_place(tensor)
        converted = self._converted(name, tensor)
        data = converted.data  # Behind a function, it is not copied.
        return kp.Weights(converted.format, converted.shape, lambda: data)

    def vector(self, name: str, length: int) -> NDArray[np.float32]:
        tensor = self._take(name, (length,))
        return kp.dequantize(kp.Weights(tensor.format, (1, length), tensor.data)).reshape(length)

    def refuse_leftovers(self) -> None:
        """A tensor that nothing asked for stands for arithmetic that would be left out."""
        for tensor in self._left.values():
            raise kp.Unsupported(f"{self.path}: a model with {tensor.name} is not supported")

    def _format(self, name: str, tensor: Tensor, columns: int) -> str:
        if self.mix is None:
            return tensor.format
        return self.mix.format_for(name, columns, self._layers, "output.weight" not in self._all)

    def _converted(self, name: str, tensor: Tensor, transposed: bool = False) -> kp.Weights:
        """Converted at first use, so that the result goes as soon as a backend has packed it."""
        rows, columns = tensor.shape[::-1] if transposed else tensor.shape
        format, source = self._format(name, tensor, columns), _in_place(tensor)
        if format == tensor.format and not transposed:
            return source
        encode = (self.mix or find_mix(format)).encode

        def convert() -> NDArray[np.uint8]:
            if transposed:
                data = encode(kp.dequantize(source).T, format)
            else:
                data = np.empty((rows, kp.FORMATS[format].row_bytes(columns)), np.uint8)
                for slab in slabs(source):
                    data[slab] = encode(source.decode(slab), format)
            data.flags.writeable = False
            tensor.release()
            return data

        # The first use may be inside a recording, which an empty context knows nothing of.
        return kp.Weights(format, (rows, columns), lambda: Context().run(convert))

    def _find(self, name: str) -> Tensor:
        if name not in self._left:
            raise kp.FormatError(f"{self.path}: the tensor {name} is missing")
        return self._left[name]

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._find(name)
        if tensor.shape != shape:
            raise kp.FormatError(
                f"{self.path}: {tensor.name} has shape {tensor.shape}, "
                f"but the model's settings call for {shape}"
            )
        return self._left.pop(name)


def _in_place(tensor: Tensor) -> kp.Weights:
    rows, columns = tensor.shape
    return kp.Weights(tensor.format, (rows, columns), tensor.data, tensor.release)


def slabs(matrix: kp.Weights) -> Iterator[slice]:
    """The matrix's rows, a few at a time."""
    rows, step = matrix.shape[0], max(1, _SLAB // matrix.shape[1])
    return (slice(start, start + step) for start in range(0, rows, step))


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    tensors: Tensors
    end_ids: frozenset[int]
    build_tokenizer: Callable[[], "Tokenizer"]
    #: The publisher's choice of temperature, top_k, top_p, min_p and repetition_penalty, if any.
    sampling: Mapping[str, float] = field(default_factory=dict)

    def build_network(self) -> "Network":
        """This takes the tensors, so it can be done once."""
        from kernport_llm.families import find_family

        family = find_family(self.config.family, lambda each: [each.name])
        network = family.build(self.config, self.tensors)
        self.tensors.refuse_leftovers()
        return network
