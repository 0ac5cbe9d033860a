"""Elementwise operations: names for expressions. Operands broadcast, and may be Python numbers."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from kernport import primitives
from kernport.arguments import as_array, broadcast
from kernport.devices import Array
from kernport.dispatch import dispatch
from kernport.dtypes import FLOAT32, DType, is_float, promote, widened
from kernport.errors import DTypeError, InvalidArgument, unknown
from kernport.expressions import Expression
from kernport.shortcuts import operation
from kernport.views import Symbolic

_PYTHON_NUMBERS = (bool, int, float)

X, Y, Z = map(Expression.input, range(3))

ACTIVATIONS = {
    "relu": Expression("maximum", X, 0),
    **{
        name: Expression(name, X)
        for name in ("sigmoid", "tanh", "softplus", "silu", "gelu", "gelu_tanh")
    },
}

# As in NumPy, these powers take the exact and quicker way.
SIMPLE_POWERS = {2: X * X, 0.5: Expression("sqrt", X), -1: Expression("reciprocal", X)}

_COMPARISONS = {Expression(name, X, Y) for name in primitives.COMPARISONS}


class Unary(Protocol):
    def __call__(self, x: Any, out: Array | None = None) -> Array: ...


class Binary(Protocol):
    def __call__(self, x: Any, y: Any, out: Array | None = None) -> Array: ...


def evaluate(expression: Expression, operands: tuple[Any, ...], out: Array | None) -> Array:
    values = [x if _number_type(x) else _as_operand(x) for x in operands]
    if expression in _COMPARISONS:
        values = [_bounded(x, other) for x, other in zip(values, values[::-1], strict=True)]
    kinds: Any = tuple(_number_type(x) or x.dtype for x in values)
    dtype, scalars = _dtypes(expression, kinds, tuple(map(type, kinds)))
    arrays = [as_scalar(x, scalars) if _number_type(x) else x for x in values]
    shape = broadcast(*(x.shape for x in arrays))
    if out is None and (order := _shared_order(arrays, shape)):
        arrays = [x.transpose(order) if x.ndim else x for x in arrays]
        return _dispatch(expression, arrays, dtype, None).transpose(np.argsort(order).tolist())
    return _dispatch(expression, arrays, dtype, out)


def _bounded(x: Any, other: Any) -> Any:
    """An integer that the other operand's dtype cannot hold compares as an infinity does."""
    if _number_type(x) is not int or _number_type(other) or other.dtype.kind not in "biu":
        return x
    if _fits(x, np.result_type(other.dtype, 0)):
        return x
    return as_scalar(math.inf if x > 0 else -math.inf, FLOAT32)


def _fits(number: Any, dtype: DType) -> bool:
    """Of a size, this asks no more than the sign where nothing could be too large."""
    limits = np.iinfo(dtype)
    if type(number) is not int and limits.bits == 64:
        return limits.min < 0 or bool(number >= 0)
    return bool(limits.min <= number <= limits.max)


def _number_type(x: Any) -> type | None:
    if type(x) in _PYTHON_NUMBERS:
        return type(x)
    return int if isinstance(x, Symbolic) else None


def _dispatch(expression: Expression, arrays: list[Array], dtype: DType, out: Any) -> Array:
    shape = broadcast(*(x.shape for x in arrays))
    return dispatch("elementwise", (expression, *arrays), shape, dtype, out, updatable=arrays)


def _shared_order(arrays: list[Array], shape: tuple[int, ...]) -> list[int] | None:
    """The order of axes in memory, if all agree on one that is not C's. The result keeps it."""
    full = [x for x in arrays if x.ndim]
    if len(shape) < 2 or any(
        x.ndim < len(shape) or x.strides[-1] == x.dtype.itemsize for x in full
    ):
        return None
    if any(x.shape != shape or x.strides != full[0].strides for x in full):
        return None
    strides = full[0].strides
    if min(strides) <= 0 or strides[-1] == min(strides) or shape[-1] == 1:
        return None
    return sorted(range(len(shape)), key=lambda axis: -strides[axis])


@lru_cache(1024)
def _dtypes(expression: Expression, kinds: tuple[Any, ...], _exact: object) -> tuple[DType, DType]:
    """The dtypes of the result and of Python numbers, which take the arrays' precision as in NumPy.

    `_exact` tells `float` from `np.dtype(float)`, which compare equal.
    """
    dtypes = [kind for kind in kinds if kind.__class__ is not type]
    samples = [
        kind(1) if kind.__class__ is type else np.ones((), FLOAT32 if kind.kind == "V" else kind)
        for kind in kinds
    ]
    try:
        with np.errstate(all="ignore"):
            result = np.result_type(expression.evaluate(samples, primitives.weak, primitives.apply))
    except (TypeError, ValueError) as error:
        raise DTypeError(str(error)) from error
    common = promote(*dtypes) if any(map(is_float, dtypes)) else np.result_type(*samples)
    if result.kind == "b":
        return result, common
    result = common if any(map(is_float, dtypes)) else result
    return result, widened(result)


def _as_operand(x: Any) -> Array:
    array = as_array("an operand", x)
    return as_scalar(x, array.dtype) if isinstance(x, np.generic) else array


def as_scalar(number: Any, dtype: DType) -> Array:
    """Read-only, which tells a graph that it is a constant."""
    if isinstance(number, Symbolic):
        if dtype.kind in "iu" and not _fits(number, dtype):
            raise InvalidArgument(f"{number} is out of bounds for {dtype}")
        return number.as_array(dtype)
    try:
        with np.errstate(over="ignore"):
            scalar = np.array(number, dtype)
    except OverflowError as error:
        raise InvalidArgument(str(error)) from error
    scalar.flags.writeable = False
    return scalar


def as_activation(activation: str | Expression | None) -> Expression | None:
    if activation is None or (isinstance(activation, Expression) and activation.arity == 1):
        return activation
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise InvalidArgument(unknown("activation", activation, ACTIVATIONS))
    return ACTIVATIONS[activation]


@operation
def elementwise(expression: Expression, *operands: Any, out: Array | None = None) -> Array:
    """Evaluate a formula on each element, in one pass over memory."""
    if not isinstance(expression, Expression):
        raise DTypeError(f"expression must be an Expression, not {type(expression).__name__}")
    if len(operands) != expression.arity or not operands:
        raise InvalidArgument(f"the formula has {expression.arity} inputs, not {len(operands)}")
    return evaluate(expression, operands, out)


def _named(function: Callable[..., Array], name: str, meaning: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = meaning
    return operation(function)


def _unary(name: str, meaning: str, expression: Expression | None = None) -> Unary:
    formula = expression or Expression(name, X)

    def function(x: Any, out: Array | None = None) -> Array:
        return evaluate(formula, (x,), out)

    result: Unary = _named(function, name, meaning)
    return result


def _binary(name: str, meaning: str, expression: Expression | None = None) -> Binary:
    formula = expression or Expression(name, X, Y)

    def function(x: Any, y: Any, out: Array | None = None) -> Array:
        return evaluate(formula, (x, y), out)

    result: Binary = _named(function, name, meaning)
    return result


add = _binary("add", "x + y.")
subtract = _binary("subtract", "x - y.")
multiply = _binary("multiply", "x * y.")
divide = _binary("divide", "x / y.")
minimum = _binary("minimum", "The smaller of x and y, or NaN if either is.")
maximum = _binary("maximum", "The larger of x and y, or NaN if either is.")
less = _binary("less", "x < y.")
less_equal = _binary("less_equal", "x <= y.")
greater = _binary("greater", "x > y.")
greater_equal = _binary("greater_equal", "x >= y.")
equal = _binary("equal", "x == y.")
not_equal = _binary("not_equal", "x != y.")

neg = _unary("neg", "-x.", -X)
abs = _unary("abs", "|x|.", Expression("absolute", X))
reciprocal = _unary("reciprocal", "1 / x.")
sqrt = _unary("sqrt", "The square root of x.")
rsqrt = _unary("rsqrt", "1 / sqrt(x).", 1 / Expression("sqrt", X))
rint = _unary("rint", "The nearest whole number, ties to even.")
floor = _unary("floor", "The largest whole number that is at most x.")
exp = _unary("exp", "e to the power x.")
log = _unary("log", "The natural logarithm of x.")
sin = _unary("sin", "The sine of x radians.")
cos = _unary("cos", "The cosine of x radians.")
tanh = _unary("tanh", "The hyperbolic tangent of x.")
erf = _unary("erf", "The error function of x.")
sigmoid = _unary("sigmoid", "1 / (1 + exp(-x)).")
softplus = _unary("softplus", "log(1 + exp(x)).")
relu = _unary("relu", "maximum(x, 0).", ACTIVATIONS["relu"])
silu = _unary("silu", "x * sigmoid(x).")


@operation
def pow(x: Any, y: Any, out: Array | None = None) -> Array:
    """x to the power y."""
    if type(y) in (int, float) and y in SIMPLE_POWERS and is_float((x := as_array("x", x)).dtype):
        return evaluate(SIMPLE_POWERS[y], (x,), out)
    return evaluate(Expression("power", X, Y), (x, y), out)


@operation
def clamp(x: Any, low: Any = None, high: Any = None, out: Array | None = None) -> Array:
    """x, but at least `low` and at most `high`. Either may be None."""
    formula, operands = X, [x := x if _number_type(x) else _as_operand(x)]
    for name, bound, sign in ("maximum", low, -1), ("minimum", high, 1):
        is_idle = bound is None or (_bounded(bound, x) is not bound and sign * bound > 0)
        if not is_idle:
            formula = Expression(name, formula, Expression.input(len(operands)))
            operands.append(bound)
    return evaluate(formula, tuple(operands), out)


@operation
def where(condition: Any, x: Any, y: Any, out: Array | None = None) -> Array:
    """x where the condition holds, and y elsewhere."""
    if (condition := as_array("condition", condition)).dtype != bool:
        condition = not_equal(condition, 0)
    return evaluate(Expression("where", X, Y, Z), (condition, x, y), out)


@operation
def leaky_relu(x: Any, slope: Any = 0.01, out: Array | None = None) -> Array:
    """x where it is positive, and slope * x elsewhere."""
    return evaluate(Expression("where", Expression("greater", X, 0), X, X * Y), (x, slope), out)


def _gelu(approximate: Any) -> Expression:
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise InvalidArgument(unknown("approximation", approximate, ["none", "tanh"]))
    return ACTIVATIONS["gelu_tanh" if approximate == "tanh" else "gelu"]


@operation
def gelu(x: Any, approximate: str = "none", out: Array | None = None) -> Array:
    """x times the normal distribution's integral up to x, or with "tanh" its approximation."""
    return evaluate(_gelu(approximate), (x,), out)


@operation
def swiglu(gate: Any, up: Any, out: Array | None = None) -> Array:
    """silu(gate) * up."""
    return evaluate(ACTIVATIONS["silu"] * Y, (gate, up), out)


@operation
def geglu(gate: Any, up: Any, approximate: str = "none", out: Array | None = None) -> Array:
    """gelu(gate) * up."""
    return evaluate(_gelu(approximate) * Y, (gate, up), out)
