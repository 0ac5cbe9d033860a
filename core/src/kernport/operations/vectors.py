"""The first level of BLAS. Pass an input as `out` to update it in place."""

from typing import Any

from kernport.arguments import as_array, as_number, check_axes
from kernport.devices import Array
from kernport.dispatch import dispatch
from kernport.dtypes import promote, scaled, summed
from kernport.errors import ShapeError
from kernport.operations.reductions import INDEX
from kernport.shortcuts import operation


@operation
def dot(x: Any, y: Any, out: Array | None = None) -> Array:
    """The inner product of two vectors."""
    x, y = _vector("x", x), _vector("y", y)
    if x.shape != y.shape:
        raise ShapeError(f"dot cannot multiply {x.shape} and {y.shape}: {len(x)} is not {len(y)}")
    return dispatch("dot", (x, y), (), promote(x.dtype, y.dtype), out)


@operation
def axpy(alpha: float, x: Any, y: Any, out: Array | None = None) -> Array:
    """alpha * x + y, for arrays of one shape."""
    alpha, x, y = as_number("alpha", alpha), as_array("x", x), as_array("y", y)
    if x.shape != y.shape:
        raise ShapeError(f"x has shape {x.shape}, but y has shape {y.shape}")
    dtype = scaled(promote(x.dtype, y.dtype), alpha)
    return dispatch("axpy", (alpha, x, y), x.shape, dtype, out, updatable=(x, y))


@operation
def scal(alpha: float, x: Any, out: Array | None = None) -> Array:
    """alpha * x."""
    alpha, x = as_number("alpha", alpha), as_array("x", x)
    return dispatch("scal", (alpha, x), x.shape, scaled(x.dtype, alpha), out, updatable=(x,))


@operation
def nrm2(x: Any, out: Array | None = None) -> Array:
    """The length of a vector, even where its squares would overflow or underflow."""
    x = _vector("x", x)
    return dispatch("nrm2", (x,), (), scaled(x.dtype, 0.5), out)


@operation
def asum(x: Any, out: Array | None = None) -> Array:
    """The sum of a vector's magnitudes."""
    x = _vector("x", x)
    return dispatch("asum", (x,), (), summed(x.dtype), out)


@operation
def iamax(x: Any, out: Array | None = None) -> Array:
    """The index, from 0, of the first of a vector's largest magnitudes."""
    if not (x := _vector("x", x)).size:
        raise ShapeError("iamax has nothing to choose from in an empty vector")
    return dispatch("iamax", (x,), (), INDEX, out)


def _vector(name: str, value: Any) -> Array:
    check_axes(name, array := as_array(name, value), "length")
    return array
