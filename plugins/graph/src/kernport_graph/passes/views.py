"""View arithmetic for passes: the elements that a view selects, found in another array."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kernport import Array
from kernport.views import Shape, View, reshaped_strides
from kernport_graph.graph import Tensor


def view_key(x: Array) -> Hashable:
    """Equal for two arrays if they are the same elements in the same order."""
    start = (id(x.storage), x.offset) if isinstance(x, View) else x.ctypes.data
    strides = (stride for size, stride in zip(x.shape, x.strides, strict=True) if size != 1)
    return start, x.dtype, x.shape, *strides


def same_view(x: Array, y: Array) -> bool:
    return x is y or view_key(x) == view_key(y)


def is_whole(x: Array) -> bool:
    """Whether a tensor is all of its buffer, in order."""
    return isinstance(x, Tensor) and x.size * x.dtype.itemsize == x.storage.nbytes and x.contiguous


def has_dense_rows(x: Array) -> bool:
    return bool(not x.ndim or x.strides[-1] == x.dtype.itemsize or x.shape[-1] == 1)


def restrided(x: Array, shape: Shape, strides: Shape) -> Array:
    """Another view that starts where x does."""
    if isinstance(x, View):
        return replace(x, shape=shape, strides=strides, is_scalar=False)
    return as_strided(x, shape, strides)


def broadcast_to(x: Array, shape: Shape) -> Array:
    if x.shape == shape:
        return x
    strides = [0 if size == 1 else stride for size, stride in zip(x.shape, x.strides, strict=True)]
    return restrided(x, shape, (*[0] * (len(shape) - x.ndim), *strides))


def reshaped(x: Array, shape: Shape) -> Array | None:
    """`x.reshape(shape)`, or None if that takes a copy."""
    if x.shape == shape:
        return x
    strides = reshaped_strides(x.shape, x.strides, shape, x.dtype.itemsize)
    return None if strides is None else restrided(x, shape, strides)


def through(view: Tensor, whole: Tensor, source: Array) -> Array | None:
    """What `view` selects of `whole`, selected of a source that broadcasts to the shape of `whole`.

    The result is None if no strides describe it, and broadcasts to the shape of the view.
    """
    if not source.ndim or same_view(view, whole):
        return source
    if 0 in view.shape:
        return None
    source, itemsize = broadcast_to(source, whole.shape), whole.dtype.itemsize
    lengths, steps = _runs(source)
    first = _digits(view.offset // itemsize, lengths)
    low, high, strides = list(first), list(first), []
    for size, stride in zip(view.shape, view.strides, strict=True):
        if size == 1 or stride == 0:
            strides.append(0)
            continue
        digits = _digits(abs(stride) // itemsize, lengths)
        run, *others = (run for run, digit in enumerate(digits) if digit != 0)
        if others:
            return None
        step, bounds = (digits[run], high) if stride > 0 else (-digits[run], low)
        bounds[run] += step * (size - 1)
        strides.append(step * steps[run])
    # An axis that left its run would carry into the next, which lies elsewhere in the source.
    if any(low[run] < 0 or high[run] >= lengths[run] for run in range(len(lengths) - 1)):
        return None
    return restrided(_from(source, first, lengths, steps), view.shape, tuple(strides))


def _runs(x: Array) -> tuple[list[int], list[int]]:
    """The lengths and strides of the axes, innermost first, with evenly spaced ones merged."""
    lengths: list[int] = []
    steps: list[int] = []
    for size, stride in zip(reversed(x.shape), reversed(x.strides), strict=True):
        if size == 1:
            continue
        if lengths and stride == lengths[-1] * steps[-1]:
            lengths[-1] *= size
        else:
            lengths.append(size)
            steps.append(stride)
    return lengths or [1], steps or [0]


def _digits(position: int, lengths: list[int]) -> list[int]:
    digits = []
    for length in lengths[:-1]:
        position, digit = divmod(position, length)
        digits.append(digit)
    return [*digits, position]


def _from(x: Array, digits: list[int], lengths: list[int], steps: list[int]) -> Array:
    """A view that starts at the element with these places in the runs."""
    if isinstance(x, np.ndarray):
        return as_strided(x, lengths, steps)[tuple(slice(digit, None) for digit in digits)]
    distance = sum(digit * step for digit, step in zip(digits, steps, strict=True))
    return replace(x, offset=x.offset + distance)
