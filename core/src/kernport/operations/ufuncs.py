"""What NumPy's ufuncs, and so Python's operators, mean on device arrays and traced tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from kernport.arguments import as_array
from kernport.devices import Array
from kernport.expressions import Expression
from kernport.operations.arithmetic import X, Y, elementwise
from kernport.operations.movement import copy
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
        return partial(elementwise, Expression(name, *map(Expression.input, range(len(inputs)))))
    if name in _ON_BOOLEANS and all(getattr(x, "dtype", type(x)) == np.dtype(bool) for x in inputs):
        return partial(elementwise, _ON_BOOLEANS[name])
    return None


def _matmul(a: Any, b: Any, out: Array | None) -> Array:
    """A vector is a row on the left and a column on the right, and its axis is dropped again."""
    a, b = as_array("a", a), as_array("b", b)
    product = gemm(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    product = product[..., 0 if a.ndim == 1 else slice(None), 0 if b.ndim == 1 else slice(None)]
    return product if out is None else copy(product, out=out)
