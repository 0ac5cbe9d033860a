"""Elementwise operations: names for expressions. Operands broadcast, and may be Python numbers."""

from functools import lru_cache
from typing import Any

import numpy as np

from kernport.arguments import as_array, broadcast
from kernport.devices import Array
from kernport.dispatch import dispatch
from kernport.dtypes import DType, is_float, promote, widened
from kernport.errors import DTypeError, InvalidArgument
from kernport.expressions import Expression

_PYTHON_NUMBERS = (bool, int, float)

_X, _Y = Expression.input(0), Expression.input(1)
_ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _NEGATIVE = _X + _Y, _X - _Y, _X * _Y, _X / _Y, -_X
_EXP = Expression("exp", _X)
_SIGMOID = 1 / (1 + Expression("exp", -_X))
_SILU = _X / (1 + Expression("exp", -_X))
_SWIGLU = _SILU * _Y


def elementwise(expression: Expression, *operands: Any, out: Array | None = None) -> Array:
    """Evaluate a formula on each element, in one pass over memory."""
    if not isinstance(expression, Expression):
        raise DTypeError(f"expression must be an Expression, not {type(expression).__name__}")
    if len(operands) != expression.arity or not operands:
        raise InvalidArgument(f"the formula has {expression.arity} inputs, not {len(operands)}")
    values = [x if type(x) in _PYTHON_NUMBERS else as_array("an operand", x) for x in operands]
    kinds: Any = tuple(type(x) if type(x) in _PYTHON_NUMBERS else x.dtype for x in values)
    dtype = _result_dtype(expression, kinds, tuple(map(type, kinds)))
    arrays = [_as_scalar(x, dtype) if type(x) in _PYTHON_NUMBERS else x for x in values]
    shape = broadcast(*(x.shape for x in arrays))
    return dispatch("elementwise", (expression, *arrays), shape, dtype, out)


@lru_cache(1024)
def _result_dtype(expression: Expression, kinds: tuple[Any, ...], _exact: object) -> DType:
    """NumPy's rule: a Python number takes the precision of the arrays beside it.

    `_exact` tells `float` from `np.dtype(float)`, which compare equal.
    """
    dtypes = [kind for kind in kinds if kind.__class__ is not type]
    if dtypes and is_float(common := promote(*dtypes)):
        return common
    samples = [kind(1) if kind.__class__ is type else np.ones((), kind) for kind in kinds]
    try:
        with np.errstate(all="ignore"):
            result = expression.evaluate(samples, float, lambda name, *xs: getattr(np, name)(*xs))
    except TypeError as error:
        raise DTypeError(str(error)) from error
    return np.result_type(result)


def _as_scalar(number: float, dtype: DType) -> Array:
    try:
        return np.array(number, widened(dtype))
    except OverflowError as error:
        raise InvalidArgument(str(error)) from error


def add(x: Any, y: Any, out: Array | None = None) -> Array:
    """x + y."""
    return elementwise(_ADD, x, y, out=out)


def subtract(x: Any, y: Any, out: Array | None = None) -> Array:
    """x - y."""
    return elementwise(_SUBTRACT, x, y, out=out)


def multiply(x: Any, y: Any, out: Array | None = None) -> Array:
    """x * y."""
    return elementwise(_MULTIPLY, x, y, out=out)


def divide(x: Any, y: Any, out: Array | None = None) -> Array:
    """x / y."""
    return elementwise(_DIVIDE, x, y, out=out)


def negative(x: Any, out: Array | None = None) -> Array:
    """-x."""
    return elementwise(_NEGATIVE, x, out=out)


def exp(x: Any, out: Array | None = None) -> Array:
    """e to the power x."""
    return elementwise(_EXP, x, out=out)


def sigmoid(x: Any, out: Array | None = None) -> Array:
    """1 / (1 + exp(-x))."""
    return elementwise(_SIGMOID, x, out=out)


def silu(x: Any, out: Array | None = None) -> Array:
    """x * sigmoid(x)."""
    return elementwise(_SILU, x, out=out)


def swiglu(gate: Any, up: Any, out: Array | None = None) -> Array:
    """silu(gate) * up."""
    return elementwise(_SWIGLU, gate, up, out=out)
