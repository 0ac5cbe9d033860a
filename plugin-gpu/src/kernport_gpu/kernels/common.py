"""What all kernels share: finding elements in strided arrays, and cutting arrays into tiles."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import triton
import triton.language as tl

from kernport import Array
from kernport_gpu.launching import Queue, Strided

F = TypeVar("F", bound=Callable[..., Any])

Tensor: TypeAlias = tl.tensor
Tuple: TypeAlias = tl.tuple
Const: TypeAlias = tl.constexpr

INFINITY = tl.constexpr(math.inf)


# With the types that Triton leaves out.
jit: Callable[[F], F] = triton.jit
at_compile_time: Callable[[F], F] = triton.constexpr_function


@jit
def locate(x: Strided, sizes: Tuple, index: Tensor) -> Tensor:
    """Where x has a flat index into its leading axes, whose sizes these are."""
    place = x.start
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        place += index % sizes[axis] * x.strides[axis]
        index //= sizes[axis]
    return place + index * x.strides[0]


@jit
def along(x: Strided, sizes: Tuple, row: Tensor, column: Tensor) -> Tensor:
    """Where x has these columns of these rows, which are counted through all its other axes."""
    return locate(x, sizes, row) + column * x.strides[-1]


@jit
def fetch(places: Tensor, mask: Tensor, other: Const = 0.0) -> Tensor:
    return tl.load(places, mask, other).to(tl.float32)


@jit
def put(places: Tensor, values: Tensor, mask: Tensor) -> None:
    tl.store(places, values.to(places.dtype.element_ty), mask)


@jit
def report(fault: Strided, index: Tensor, bad: Tensor) -> None:
    """Have the host raise `OutOfRange` when it next waits for the GPU."""
    flag = fault.start + tl.zeros_like(index)
    tl.store(flag, 1, bad)
    tl.store(flag + 1, index, bad)


@jit
def half_scale(peak: Tensor) -> Tuple:
    """The power of two that takes a peak to just inside float16's range, and its inverse."""
    exponent = tl.maximum(peak.to(tl.int32, bitcast=True) >> 23, 15) - 14
    scale, inverse = (254 - exponent) << 23, exponent << 23
    return scale.to(tl.float32, bitcast=True), inverse.to(tl.float32, bitcast=True)


class Rows(NamedTuple):
    """An array seen as rows: the sizes of its leading axes, their product, and the last size."""

    sizes: Any
    total: Any
    width: Any


@jit
def own_rows(rows: Rows, height: Const) -> Tensor:
    """For a program that takes whole rows. Those past the end repeat the last, harmlessly."""
    return tl.minimum(tl.program_id(0) * height + tl.arange(0, height), rows.total - 1)[:, None]


@jit
def own_tile(rows: Rows, height: Const, span: Const) -> Tuple:
    """For a program that takes one tile: its rows, its columns, and which of them exist."""
    across = tl.cdiv(rows.width, span)
    row = tl.program_id(0) // across * height + tl.arange(0, height)[:, None]
    column = tl.program_id(0) % across * span + tl.arange(0, span)[None, :]
    return row, column, (row < rows.total) & (column < rows.width)


def is_roomy(queue: Queue) -> bool:
    """Whether the GPU has the shared memory of those made for data centres, for large tiles."""
    return bool(queue.driver.shared_bytes >= 160 << 10)


def pieces(size: int, piece: int) -> int:
    return -(-size // piece)


def power_of_two(size: int, least: int = 1, most: int = 1 << 30) -> int:
    """The first that holds the size, within limits."""
    return min(max(1 << (int(size) - 1).bit_length(), least), most)


def tile(rows: Rows, area: int, widest: int | None = None) -> tuple[int, int]:
    """A height and a span. Few shapes are possible, since each is a compilation."""
    span = power_of_two(rows.width, 16, widest or area)
    return max(1, area // span), span


def tiles(rows: Rows, height: int, span: int) -> int:
    return pieces(rows.total, height) * pieces(rows.width, span)


def merged(arrays: Sequence[Array], inner: int) -> list[Array]:
    """The arrays, with as few axes as they allow before the last `inner`, but at least one.

    Those axes broadcast to the first array's. An array that is None stays so.
    """
    outer = arrays[0].shape[: arrays[0].ndim - inner]
    full = [x.broadcast_to(outer + x.shape[x.ndim - inner :]) for x in arrays if x is not None]
    sizes: list[int] = []
    steps: list[list[int]] = []
    for axis, size in enumerate(outer):
        own = [x.strides[axis] for x in full]
        if size > 1 and sizes and steps[-1] == [step * size for step in own]:
            sizes[-1], steps[-1] = sizes[-1] * size, own
        elif size > 1:
            sizes.append(size)
            steps.append(own)
    sizes, steps = sizes or [1], steps or [[0] * len(full)]
    results = (
        replace(x, shape=(*sizes, *x.shape[len(outer) :]), strides=own + x.strides[len(outer) :])
        for x, own in zip(full, zip(*steps, strict=True), strict=True)
    )
    return [None if x is None else next(results) for x in arrays]


def as_rows(*arrays: Array) -> tuple[Rows, list[Array]]:
    """The rows of the first array, and all the arrays with axes to match."""
    first, *_ = views = merged(arrays, 1)
    return Rows(first.shape[:-1], math.prod(first.shape[:-1]), first.shape[-1]), views
