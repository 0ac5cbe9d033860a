"""Matrix products. Narrow floats are summed in float32, which a float32 `out` keeps."""

from typing import Any

import numpy as np

from kernport.arguments import as_array, broadcast, check_axes
from kernport.devices import Array
from kernport.dispatch import dispatch
from kernport.dtypes import floating, promote
from kernport.errors import ShapeError
from kernport.weights import Weights


def linear(x: Any, w: Any, out: Array | None = None) -> Array:
    """`x @ w.T`, where w is a matrix or `Weights`. With `Weights`, the result has the dtype of x.

    Against block-quantized weights, a backend may round x to int8 with one scale to 32 values.
    """
    x = as_array("x", x)
    w = w if isinstance(w, Weights) else as_array("w", w)
    check_axes("x", x, "...", "inputs")
    check_axes("w", w, "outputs", "inputs")
    _check_inner("linear", x, w, w.shape[1])
    dtype = floating(x.dtype) if isinstance(w, Weights) else promote(x.dtype, w.dtype)
    return dispatch("linear", (x, w), (*x.shape[:-1], w.shape[0]), dtype, out)


def gemm(a: Any, b: Any, out: Array | None = None) -> Array:
    """`a @ b` for matrices, or for stacks of them that broadcast."""
    a, b = as_array("a", a), as_array("b", b)
    check_axes("a", a, "...", "rows", "inner")
    check_axes("b", b, "...", "inner", "columns")
    _check_inner("gemm", a, b, b.shape[-2])
    shape = (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return dispatch("gemm", (a, b), shape, promote(a.dtype, b.dtype), out)


def gemv(a: Any, x: Any, out: Array | None = None) -> Array:
    """`a @ x` for a matrix and a vector."""
    a, x = as_array("a", a), as_array("x", x)
    check_axes("a", a, "rows", "columns")
    check_axes("x", x, "columns")
    _check_inner("gemv", a, x, len(x))
    return dispatch("gemv", (a, x), a.shape[:1], promote(a.dtype, x.dtype), out)


def dot(x: Any, y: Any, out: Array | None = None) -> Array:
    """The inner product of two vectors, as a scalar."""
    x, y = as_array("x", x), as_array("y", y)
    check_axes("x", x, "length")
    check_axes("y", y, "length")
    _check_inner("dot", x, y, len(y))
    result = dispatch("dot", (x, y), (), promote(x.dtype, y.dtype), out)
    return result[()] if out is None and isinstance(result, np.ndarray) else result


def _check_inner(operation: str, left: Array, right: Array, inner: int) -> None:
    if left.shape[-1] != inner:
        raise ShapeError(
            f"{operation} cannot multiply shapes {left.shape} and {right.shape}: "
            f"{left.shape[-1]} is not {inner}"
        )
