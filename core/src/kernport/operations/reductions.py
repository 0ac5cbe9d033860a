"""Operations that reduce axes. `axis` and `keepdims` are as in NumPy."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from kernport.arguments import (
    as_array,
    as_axis,
    as_destination,
    as_flag,
    as_integer,
    check_out,
    is_dense,
)
from kernport.devices import Array
from kernport.dispatch import dispatch, reshape
from kernport.dtypes import DType, scaled, summed, widened
from kernport.errors import InvalidArgument, ShapeError
from kernport.shortcuts import operation

Axes: TypeAlias = int | Sequence[int] | None

INDEX = np.dtype(np.int64)


@operation
def sum(x: Any, axis: Axes = None, keepdims: bool = False, out: Array | None = None) -> Array:
    """The sum along some axes, or of everything."""
    return _reduce("sum", x := as_array("x", x), axis, keepdims, summed(x.dtype), out)


@operation
def mean(x: Any, axis: Axes = None, keepdims: bool = False, out: Array | None = None) -> Array:
    """The mean along some axes, or of everything."""
    x = as_array("x", x)
    return _reduce("mean", x, axis, keepdims, scaled(x.dtype, 0.5), out)


@operation
def max(x: Any, axis: Axes = None, keepdims: bool = False, out: Array | None = None) -> Array:
    """The largest value along some axes, or of all. NaN is the largest."""
    return _reduce("max", x := as_array("x", x), axis, keepdims, x.dtype, out)


@operation
def min(x: Any, axis: Axes = None, keepdims: bool = False, out: Array | None = None) -> Array:
    """The smallest value along some axes, or of all. NaN is the smallest."""
    return _reduce("min", x := as_array("x", x), axis, keepdims, x.dtype, out)


@operation
def argmax(x: Any, axis: int | None = None, keepdims: bool = False, out: Any = None) -> Array:
    """Where the first of the largest values lies along an axis, or in the flattened array."""
    axis = None if axis is None else as_integer("axis", axis)
    return _reduce("argmax", as_array("x", x), axis, keepdims, INDEX, out)


def _reduce(kind: str, x: Array, axis: Axes, keepdims: bool, dtype: DType, out: Any) -> Array:
    """Backends reduce one axis. Neighbouring axes merge into one, and the others take turns."""
    given = range(x.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    axes = {as_axis(each, x.shape) for each in given}
    if len(axes) < len(given):
        raise InvalidArgument(f"axis {axis} names an axis twice")
    if kind not in ("sum", "mean") and any(x.shape[each] == 0 for each in axes):
        raise ShapeError(f"{kind} has nothing to choose from in shape {x.shape}")
    kept = [1 if each in axes else size for each, size in enumerate(x.shape)]
    shape = tuple(
        size for each, size in enumerate(kept) if as_flag("keepdims", keepdims) or each not in axes
    )
    if out is not None:
        check_out(out := as_destination(out), shape, dtype)
        dtype = out.dtype

    *earlier, last = _runs(axes)[::-1] or [range(0)]
    for run in earlier:
        x = _reduce_run(kind, x, run, widened(dtype), None)
    if out is not None and is_dense(out):
        _reduce_run(kind, x, last, dtype, out)
        return out
    result = _reduce_run(kind, x, last, dtype, None).reshape(shape)
    return result if out is None else dispatch("copy", (result,), shape, dtype, out)


def _runs(axes: set[int]) -> list[range]:
    starts = sorted(axis for axis in axes if axis - 1 not in axes)
    stops = sorted(axis + 1 for axis in axes if axis + 1 not in axes)
    return list(map(range, starts, stops))


def _reduce_run(kind: str, x: Array, run: range, dtype: DType, out: Array | None) -> Array:
    before, after = x.shape[: run.start], x.shape[run.stop :]
    x, shape = (
        reshape(x, (*before, math.prod(x.shape[run.start : run.stop]), *after)),
        (*before, 1, *after),
    )
    out = None if out is None else out.reshape(shape)
    if kind == "argmax":
        return dispatch("argmax", (x, run.start), shape, dtype, out)
    return dispatch("reduce", (kind, x, run.start), shape, dtype, out)


@operation
def top_k(x: Any, k: int, axis: int = -1) -> tuple[Array, Array]:
    """The k largest values along an axis, largest first, and their indices.

    NaN is the largest, and of equal values the first comes first.
    """
    x, k = as_array("x", x), as_integer("k", k)
    axis = as_axis(axis, x.shape)
    if not 0 <= k <= x.shape[axis]:
        raise InvalidArgument(f"k must be from 0 to {x.shape[axis]}, not {k}")
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    indices = dispatch("top_k", (x, k, axis), shape, INDEX, None)
    return dispatch("gather_along", (x, indices, axis), shape, x.dtype, None), indices
