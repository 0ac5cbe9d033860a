"""View arithmetic for passes: the elements that a view selects, found in another array.

Shapes may be symbolic. They are compared with `same`, which ties no trace to its example's sizes.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kernport import Array
from kernport.views import Shape, View, reshaped_strides
from kernport_graph.graph import Tensor
from kernport_graph.sizes import Size, same


class NoSuchView(Exception):
    """No strides describe what was asked for. A rule that meets this has no effect."""


def view_key(x: Array) -> Hashable:
    """Equal for two arrays if they are the same elements in the same order."""
    start = (id(x.storage), _settled(x.offset)) if isinstance(x, View) else x.ctypes.data
    return start, x.dtype, x.ndim, *map(_settled, (*x.shape, *_strides(x)))


def same_view(x: Array, y: Array) -> bool:
    if not (isinstance(x, View) and isinstance(y, View)):
        return view_key(x) == view_key(y)
    return x is y or (
        x.storage is y.storage
        and same((x.shape, x.offset), (y.shape, y.offset))
        and same(_strides(x), _strides(y))
    )


def is_whole(x: Any) -> bool:
    """Whether it is a tensor that is all of its buffer, in order."""
    if not isinstance(x, Tensor):
        return False
    reach = x.dtype.itemsize
    for size, stride in zip(reversed(x.shape), reversed(x.strides), strict=True):
        if not same(stride, reach) and size != 1:
            return False
        reach *= size
    return same(reach, x.storage.nbytes)


def has_dense_rows(x: Array) -> bool:
    return not x.ndim or same(x.strides[-1], x.dtype.itemsize) or same(x.shape[-1], 1)


def is_symbolic(*sizes: Any) -> bool:
    return any(type(_settled(size)) is Size for size in sizes)


def restrided(x: Array, shape: Sequence[int], strides: Sequence[int], distance: int = 0) -> Array:
    """Another view of the same memory, which starts so many bytes after x."""
    if not isinstance(x, Tensor):
        if is_symbolic(*shape, *strides, distance):
            raise NoSuchView
        shape, strides, distance = [*map(int, shape)], [*map(int, strides)], int(distance)
    if isinstance(x, np.ndarray):
        return as_strided(as_strided(x, (2,), (distance,))[1:], shape, strides)
    offset = x.offset + distance
    return replace(x, shape=tuple(shape), strides=tuple(strides), offset=offset, is_scalar=False)


def broadcast_to(x: Array, shape: Shape) -> Array:
    return x if same(x.shape, shape) else restrided(x, shape, _stretched(x, shape))


def reshaped(x: Array, shape: Shape, target: Shape) -> Array:
    """x broadcast to a shape and reshaped to the target, except that it broadcasts to that."""
    if same(shape, target) and x.ndim == len(shape):
        return x
    strides = _stretched(x, shape)
    if not same(shape, target):
        strides = reshaped_strides(shape, strides, target, x.dtype.itemsize)  # type: ignore[assignment]
    if strides is None:
        raise NoSuchView
    return _compact(x, target, strides)


def through(view: Tensor, whole: Tensor, source: Array) -> Array:
    """What `view` selects of `whole`, selected of a source that broadcasts to the shape of `whole`.

    The result broadcasts to the shape of the view.
    """
    if not source.ndim or same_view(view, whole):
        return source
    if 0 in view.shape:
        raise NoSuchView
    lengths, steps = _runs(whole.shape, _stretched(source, whole.shape))
    itemsize = whole.dtype.itemsize
    first = _digits(view.offset // itemsize, lengths)
    low, high, strides = list(first), list(first), []
    for size, stride in zip(view.shape, _strides(view), strict=True):
        if stride == 0 or size == 1:
            strides.append(0)
            continue
        digits = _digits(abs(stride) // itemsize, lengths)
        run, *others = (run for run, digit in enumerate(digits) if digit != 0)
        if others:
            raise NoSuchView
        step, bounds = (digits[run], high) if stride > 0 else (-digits[run], low)
        bounds[run] += step * (size - 1)
        strides.append(step * steps[run])
    # An axis that left its run would carry into the next, which lies elsewhere in the source.
    if any(low[run] < 0 or high[run] >= lengths[run] for run in range(len(lengths) - 1)):
        raise NoSuchView
    distance = sum(digit * step for digit, step in zip(first, steps, strict=True))
    return _compact(source, view.shape, strides, distance)


def _runs(shape: Shape, strides: Shape) -> tuple[list[int], list[int]]:
    """The lengths and strides of the axes, innermost first, with evenly spaced ones merged."""
    lengths: list[int] = []
    steps: list[int] = []
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if lengths and same(stride, lengths[-1] * steps[-1]):
            lengths[-1] *= size
        elif size != 1:
            lengths.append(size)
            steps.append(stride)
    return lengths or [1], steps or [0]


def _digits(position: int, lengths: list[int]) -> list[int]:
    digits = []
    for length in lengths[:-1]:
        position, digit = (0, position) if position < length else divmod(position, length)
        digits.append(digit)
    return [*digits, position]


def _compact(x: Array, shape: Shape, strides: Sequence[int], distance: int = 0) -> Array:
    """With a size of 1 for each axis that only repeats, which a constant can then express."""
    sizes = [1 if same(step, 0) else size for size, step in zip(shape, strides, strict=True)]
    return restrided(x, sizes, strides, distance)


def _stretched(x: Array, shape: Shape) -> Shape:
    """The strides of x when it is broadcast."""
    return (*[0] * (len(shape) - x.ndim), *_strides(x, shape[len(shape) - x.ndim :]))


def _strides(x: Array, shape: Shape | None = None) -> Shape:
    """With 0 for each axis of size 1. A symbolic size can be 1 if the wanted one differs."""
    axes = zip(x.shape, x.strides, shape or x.shape, strict=True)
    return tuple(
        0 if same(size, 1) or (size is not wanted and size != wanted) else stride
        for size, stride, wanted in axes
    )


def _settled(size: Any) -> Any:
    """A plain integer, if guards have left a size only one value."""
    return size + 0 if type(size) is Size else size
