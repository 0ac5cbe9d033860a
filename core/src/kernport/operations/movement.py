"""Operations that move values without computing on them."""

from collections.abc import Sequence
from typing import Any

from kernport.arguments import (
    as_array,
    as_axis,
    as_destination,
    as_indices,
    check_axes,
    check_broadcasts,
)
from kernport.devices import Array
from kernport.dispatch import dispatch
from kernport.dtypes import FLOAT32, DType, as_dtype, is_float, promote
from kernport.errors import DTypeError, InvalidArgument, ShapeError
from kernport.shortcuts import operation
from kernport.views import Shape
from kernport.weights import Weights


@operation
def cast(x: Any, dtype: Any, out: Array | None = None) -> Array:
    """A contiguous copy in another dtype, converted as by `astype`."""
    x = as_array("x", x)
    return dispatch("copy", (x,), x.shape, as_dtype(dtype), out)


@operation
def copy(x: Any, out: Array | None = None) -> Array:
    """A contiguous copy of x, or `out[...] = x`, which broadcasts and converts."""
    x = as_array("x", x)
    if out is None:
        return dispatch("copy", (x,), x.shape, x.dtype, None)
    out = _destination_for(out, x.dtype)
    check_broadcasts("x", x.shape, out.shape)
    return dispatch("copy", (x,), out.shape, out.dtype, out)


@operation
def gather_rows(table: Any, indices: Any, out: Array | None = None) -> Array:
    """`table[indices]` for a matrix, such as the embeddings of tokens. `Weights` give float32."""
    table = table if isinstance(table, Weights) else as_array("table", table)
    check_axes("table", table, "rows", "width")
    rows, width = table.shape
    indices = as_indices("indices", indices, slice(-rows, rows))
    dtype = FLOAT32 if isinstance(table, Weights) else table.dtype
    return dispatch("gather_rows", (table, indices), (*indices.shape, width), dtype, out)


@operation
def scatter_rows(rows: Any, indices: Any, out: Array) -> Array:
    """`out[..., indices, :] = rows`, as in writing to a KV cache. Of repeats, the last wins.

    Indices with more axes broadcast over the leading ones, so each matrix may have its own.
    """
    rows = as_array("rows", rows)
    out = _destination_for(out, rows.dtype)
    check_axes("out", out, "...", "rows", "width")
    *outer, capacity, width = out.shape
    indices = as_indices("indices", indices, slice(-capacity, capacity))
    check_axes("indices", indices, "...", "rows")
    check_broadcasts("indices", indices.shape, (*outer, indices.shape[-1]))
    if rows.shape != (wanted := (*outer, indices.shape[-1], width)):
        raise ShapeError(f"rows has shape {rows.shape}, but out and indices need {wanted}")
    if rows.size == 0:
        return out
    return dispatch("scatter_rows", (rows, indices), out.shape, out.dtype, out)


@operation
def transpose(x: Any, axes: Sequence[int] | None = None, out: Array | None = None) -> Array:
    """A contiguous copy with the axes in another order, by default the reverse."""
    x = as_array("x", x)
    order = range(x.ndim)[::-1] if axes is None else [as_axis(axis, x.shape) for axis in axes]
    if sorted(order) != list(range(x.ndim)):
        raise ShapeError(f"axes {axes} are no ordering of shape {x.shape}")
    x = x.transpose(tuple(order))
    return dispatch("copy", (x,), x.shape, x.dtype, out)


@operation
def gather_along(x: Any, indices: Any, axis: int = -1, out: Array | None = None) -> Array:
    """`np.take_along_axis`, for indices that have the shape of x on every other axis."""
    x = as_array("x", x)
    axis = as_axis(axis, x.shape)
    indices = as_indices("indices", indices, slice(-x.shape[axis], x.shape[axis]))
    if _without(indices.shape, axis) != _without(x.shape, axis):
        raise ShapeError(f"x {x.shape} and indices {indices.shape} must agree but on axis {axis}")
    return dispatch("gather_along", (x, indices, axis), indices.shape, x.dtype, out)


def concat(arrays: Sequence[Any], axis: int = 0, out: Array | None = None) -> Array:
    """Arrays joined along an axis."""
    if not isinstance(arrays, tuple | list) or not arrays:
        raise InvalidArgument("concat needs a list or a tuple of one or more arrays")
    return _concat(axis, *arrays) if out is None else _concat(axis, *arrays, out=out)


@operation
def _concat(axis: int, *parts: Any, out: Array | None = None) -> Array:
    first, *_ = arrays = [as_array("an array", part) for part in parts]
    axis = as_axis(axis, first.shape)
    for other in arrays:
        if _without(other.shape, axis) != _without(first.shape, axis):
            raise ShapeError(f"shapes {first.shape} and {other.shape} do not join on axis {axis}")
    shape = *first.shape[:axis], sum(x.shape[axis] for x in arrays), *first.shape[axis + 1 :]
    return dispatch("concat", (axis, *arrays), shape, promote(*{x.dtype for x in arrays}), out)


def _without(shape: Shape, axis: int) -> tuple[int, Shape]:
    return len(shape), shape[:axis] + shape[axis + 1 :]


def _destination_for(out: Array, source: DType) -> Array:
    out = as_destination(out)
    if is_float(source) and not is_float(out.dtype):
        raise DTypeError(f"out has dtype {out.dtype}, which cannot hold {source} values")
    return out
