"""Operations that move values without computing on them."""

from typing import Any

from kernport.arguments import as_array, as_indices, check_axes, check_broadcasts, check_writable
from kernport.devices import Array
from kernport.dispatch import dispatch
from kernport.dtypes import FLOAT32, DType, as_dtype, is_float
from kernport.errors import DTypeError, ShapeError
from kernport.weights import Weights


def cast(x: Any, dtype: Any, out: Array | None = None) -> Array:
    """A contiguous copy in another dtype, converted as by `astype`."""
    x = as_array("x", x)
    return dispatch("copy", (x,), x.shape, as_dtype(dtype), out)


def copy(x: Any, out: Array | None = None) -> Array:
    """A contiguous copy of x, or `out[...] = x`, which broadcasts and converts."""
    x = as_array("x", x)
    if out is None:
        return dispatch("copy", (x,), x.shape, x.dtype, None)
    _check_destination(out, x.dtype)
    check_broadcasts("x", x.shape, out.shape)
    return dispatch("copy", (x,), out.shape, out.dtype, out)


def gather_rows(table: Any, indices: Any, out: Array | None = None) -> Array:
    """`table[indices]` for a matrix, such as the embeddings of tokens. `Weights` give float32."""
    table = table if isinstance(table, Weights) else as_array("table", table)
    check_axes("table", table, "rows", "width")
    rows, width = table.shape
    indices = as_indices("indices", indices, range(-rows, rows))
    dtype = FLOAT32 if isinstance(table, Weights) else table.dtype
    return dispatch("gather_rows", (table, indices), (*indices.shape, width), dtype, out)


def scatter_rows(rows: Any, indices: Any, out: Array) -> Array:
    """`out[..., indices, :] = rows`, as in writing to a KV cache. Of repeats, the last wins."""
    rows = as_array("rows", rows)
    _check_destination(out, rows.dtype)
    check_axes("out", out, "...", "rows", "width")
    *outer, capacity, width = out.shape
    indices = as_indices("indices", indices, range(-capacity, capacity))
    check_axes("indices", indices, "rows")
    if rows.shape != (wanted := (*outer, len(indices), width)):
        raise ShapeError(f"rows has shape {rows.shape}, but out and indices need {wanted}")
    if rows.size == 0:
        return out
    return dispatch("scatter_rows", (rows, indices), out.shape, out.dtype, out)


def _check_destination(out: Array, source: DType) -> None:
    check_writable(out)
    if is_float(source) and not is_float(out.dtype):
        raise DTypeError(f"out has dtype {out.dtype}, which cannot hold {source} values")
