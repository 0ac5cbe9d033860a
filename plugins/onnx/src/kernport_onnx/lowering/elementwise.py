"""Operators that compute each element from those in the same place."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

import kernport as kp
from kernport import Array, Expression
from kernport.dtypes import FLOAT32, is_float, widened
from kernport_onnx.lowering.arrays import as_type, constant, largest
from kernport_onnx.lowering.registry import decline_if, lowers
from kernport_onnx.nodes import Node

X, Y = map(Expression.input, range(2))
where, less, greater = (partial(Expression, name) for name in ("where", "less", "greater"))

_DIRECT: dict[str, Callable[..., Array]] = {
    "Abs": kp.abs,
    "Add": kp.add,
    "And": kp.minimum,
    "Cos": kp.cos,
    "Equal": kp.equal,
    "Exp": kp.exp,
    "Greater": kp.greater,
    "GreaterOrEqual": kp.greater_equal,
    "Less": kp.less,
    "LessOrEqual": kp.less_equal,
    "Log": kp.log,
    "Mul": kp.multiply,
    "Neg": kp.neg,
    "Or": kp.maximum,
    "Reciprocal": kp.reciprocal,
    "Relu": kp.relu,
    "Sigmoid": kp.sigmoid,
    "Sin": kp.sin,
    "Softplus": kp.softplus,
    "Sqrt": kp.sqrt,
    "Sub": kp.subtract,
    "Tanh": kp.tanh,
    "Where": kp.where,
    "Xor": kp.not_equal,
}


def clamped(x: Expression, low: float, high: float) -> Expression:
    return Expression("minimum", Expression("maximum", x, low), high)


def _hard_sigmoid(alpha: float, beta: float) -> Expression:
    return clamped(X * alpha + beta, 0, 1)


def _elu(alpha: float) -> Expression:
    return where(less(X, 0), (Expression("exp", X) - 1) * alpha, X)


_FORMULAS = {
    "Ceil": -Expression("floor", -X),
    "Erf": Expression("erf", X),
    "Floor": Expression("floor", X),
    "HardSwish": X * _hard_sigmoid(1 / 6, 0.5),
    "IsNaN": Expression("not_equal", X, X),
    "Mish": X * Expression("tanh", Expression("softplus", X)),
    "Round": Expression("rint", X),
    "Softsign": X / (1 + Expression("absolute", X)),
    "Tan": Expression("sin", X) / Expression("cos", X),
}


def _direct(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *inputs: function(*inputs)


def _formula(expression: Expression) -> Callable[[Array], Array]:
    def lowering(x: Array) -> Array:
        decline_if(not is_float(x.dtype))
        return kp.elementwise(expression, x)

    return lowering


for _operator, _function in _DIRECT.items():
    lowers(_operator)(_direct(_function))
for _operator, _expression in _FORMULAS.items():
    lowers(_operator)(_formula(_expression))


@lowers("Not")
def logical_not(x: Array) -> Array:
    return kp.equal(x, constant(False, bool))


@lowers("Sign")
def sign(x: Array) -> Array:
    if is_float(x.dtype):
        return kp.elementwise(where(greater(X, 0), 1, where(less(X, 0), -1, X)), x)
    return kp.clamp(x, -1 if x.dtype.kind == "i" else None, 1)


@lowers("Div")
def divide(x: Array, y: Array) -> Array:
    if is_float(x.dtype):
        return kp.divide(x, y)
    decline_if(x.dtype.itemsize > 4)  # Below that, the quotient in float64 truncates rightly.
    return kp.cast(kp.divide(kp.cast(x, np.float64), kp.cast(y, np.float64)), x.dtype)


@lowers("Pow")
def power(x: Array, y: Array) -> Array:
    decline_if(not is_float(x.dtype))
    if isinstance(y, np.ndarray) and y.size == 1 and y.ndim <= x.ndim:
        exponent = float(y.item())
        return kp.elementwise(X * X * X, x) if exponent == 3 else kp.pow(x, exponent)
    return as_type(kp.pow(x, y), x.dtype)


@lowers("Max", "Min")
def extreme(*inputs: Array, node: Node) -> Array:
    return reduce(kp.maximum if node.operator == "Max" else kp.minimum, inputs)


@lowers("Sum", "Mean")
def total(first: Array, *others: Array, node: Node) -> Array:
    """Narrow floats are summed in float32, where a part of the sum cannot overflow."""
    y = reduce(kp.add, others, as_type(first, widened(first.dtype)))
    return as_type(kp.divide(y, 1 + len(others)) if node.operator == "Mean" else y, first.dtype)


@lowers("Clip")
def clip(x: Array, min: Array | None = None, max: Array | None = None, *, node: Node) -> Array:
    """A bound that is left out is the last finite number of its dtype."""
    if is_float(x.dtype):
        dtype = x.dtype if (node.file.opset or 0) >= 11 else FLOAT32
        min = constant(-largest(dtype), dtype) if min is None else min
        max = constant(largest(dtype), dtype) if max is None else max
    # Before opset 11 the bounds are attributes, and so float32.
    low, high = (None if bound is None else as_type(bound, x.dtype) for bound in (min, max))
    return x if low is None and high is None else kp.clamp(x, low, high)


@lowers("IsInf")
def is_infinite(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    if detect_negative and detect_positive:
        return kp.elementwise(Expression("equal", Expression("absolute", X), math.inf), x)
    return kp.equal(x, math.inf if detect_positive else -math.inf if detect_negative else math.nan)


@lowers("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return kp.leaky_relu(x, alpha)


@lowers("PRelu")
def parametric_relu(x: Array, slope: Array) -> Array:
    return kp.elementwise(where(less(X, 0), X * Y, X), x, slope)


@lowers("Shrink")
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    formula = where(less(X, -lambd), X + bias, where(greater(X, lambd), X - bias, 0))
    return as_type(
        kp.elementwise(formula, as_type(x, widened(x.dtype) if is_float(x.dtype) else np.float64)),
        x.dtype,
    )


@lowers("Gelu")
def gelu(x: Array, *, approximate: str = "none") -> Array:
    return kp.gelu(x, approximate)


@lowers("HardSigmoid")
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return kp.elementwise(_hard_sigmoid(alpha, beta), x)


@lowers("Elu")
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return kp.elementwise(_elu(alpha), x)


@lowers("Celu")
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return kp.elementwise(where(less(X, 0), (Expression("exp", X / alpha) - 1) * alpha, X), x)


@lowers("Selu")
def selu(
    x: Array, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Array:
    return kp.elementwise(_elu(alpha) * gamma, x)
