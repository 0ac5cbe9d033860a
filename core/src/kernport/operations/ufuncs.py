"""What NumPy's ufuncs, and so Python's operators, mean on device arrays and traced tensors."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from kernport.arguments import as_array
from kernport.devices import Array
from kernport.dtypes import is_float, promote
from kernport.errors import DTypeError, ShapeError
from kernport.expressions import Expression
from kernport.operations.arithmetic import X, Y, as_scalar, elementwise
from kernport.operations.movement import cast, copy
from kernport.operations.products import gemm
from kernport.primitives import PRIMITIVES

_ON_BOOLEANS = {
    **dict.fromkeys(["logical_and", "bitwise_and"], Expression("minimum", X, Y)),
    **dict.fromkeys(["logical_or", "bitwise_or"], Expression("maximum", X, Y)),
    **dict.fromkeys(["logical_xor", "bitwise_xor"], Expression("not_equal", X, Y)),
    **dict.fromkeys(["logical_not", "invert"], Expression("equal", X, 0)),
}


def operation_for(ufunc: np.ufunc, inputs: Sequence[Any]) -> Callable[..., Array] | None:
    """A function of the inputs and `out`, or None if no operation does what the ufunc does."""
    if (name := ufunc.__name__) == "matmul":
        return _matmul
    if name in PRIMITIVES:
        return partial(_apply, Expression(name, *map(Expression.input, range(len(inputs)))))
    if name in _ON_BOOLEANS and all(getattr(x, "dtype", type(x)) == np.dtype(bool) for x in inputs):
        return partial(_apply, _ON_BOOLEANS[name])
    return None


def store(result: Array, out: Array | None) -> Array:
    """As a ufunc does, which converts within a kind of number and broadcasts."""
    if out is not None and not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise DTypeError(f"out has dtype {out.dtype}, but the result has dtype {result.dtype}")
    return result if out is None else copy(result, out=out)


def assign(value: Any, out: Array) -> None:
    """`out[...] = value`, which converts any number and drops leading axes of size 1."""
    if type(value) in (int, float):
        value = as_scalar(value, out.dtype)
    value = as_array("the value", value)
    while value.ndim > out.ndim and value.shape[0] == 1:
        value = value[0, ...]
    copy(cast(value, out.dtype) if is_float(value.dtype) > is_float(out.dtype) else value, out=out)


def _apply(expression: Expression, *inputs: Any, out: Array | None) -> Array:
    if out is not None:
        with suppress(DTypeError, ShapeError):
            if all(getattr(x, "dtype", out.dtype) == out.dtype for x in inputs):
                return elementwise(expression, *inputs, out=out)
    return store(elementwise(expression, *inputs), out)


def _matmul(a: Any, b: Any, out: Array | None) -> Array:
    """A vector is a row on the left and a column on the right, and its axis is dropped again."""
    a, b = as_array("a", a), as_array("b", b)
    dtype = np.matmul.resolve_dtypes((a.dtype, b.dtype, None))[-1]
    if is_float(dtype) and promote(a.dtype, b.dtype) != dtype:  # NumPy has no bfloat16 product.
        a = cast(a, dtype)
    product = gemm(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    product = product[..., 0 if a.ndim == 1 else slice(None), 0 if b.ndim == 1 else slice(None)]
    return store(product if product.dtype == dtype else cast(product, dtype), out)
