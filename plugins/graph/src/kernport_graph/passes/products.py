"""Bias, scale, activation and residual become part of the product that they follow."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernport import Array, Expression, primitives
from kernport.dtypes import is_float
from kernport.ownership import frozen
from kernport_graph.passes.formulas import SUMS, Formula, X, factor_of
from kernport_graph.passes.fusion import MAX_TERMS
from kernport_graph.passes.rewriter import Node, Rewriter
from kernport_graph.passes.tails import Tail, absorb_tail, along
from kernport_graph.passes.views import broadcast_to

#: Where the channels lie in the result, and where the activation lies among the arguments.
_CHANNELS = {"linear": -1, "conv2d": 1}
_ACTIVATION = {"linear": 3, "conv2d": 5}
_WEIGHT, _BIAS, _RESIDUAL = 1, 2, 4


def gemm_to_linear(graph: Rewriter) -> None:
    """A product with one constant matrix is a `linear`, whose weights can be packed."""
    graph.apply(_as_linear, "gemm")


def _as_linear(graph: Rewriter, node: Node) -> Array | None:
    return _linear(graph, node) if graph.is_constant(node.arguments[1]) else None


def _linear(graph: Rewriter, gemm: Node, activation: Expression | None = None) -> Array | None:
    a, b, c, alpha, beta = gemm.arguments
    if b.ndim != 2 or alpha != 1 or not is_float(a.dtype):
        return None
    bias = residual = None
    if c is not None:
        bias = along(c, -1, gemm.shape)
        if beta != 1 or (bias is None and activation):
            return None
        residual = broadcast_to(c, gemm.shape) if bias is None else None
    return graph.emit("linear", (a, b.T, bias, activation, residual), gemm.shape, gemm.dtype)


def finish_products(graph: Rewriter) -> None:
    graph.apply(_finished, "elementwise")


def _finished(graph: Rewriter, node: Node) -> Array | None:
    result = absorb_tail(graph, node, _finish_layer, *_CHANNELS)
    return absorb_tail(graph, node, _finish_gemm, "gemm") if result is None else result


def _finish_gemm(graph: Rewriter, tail: Tail) -> Array | None:
    a, b, c, alpha, beta = tail.head.arguments
    if tail.expression in SUMS and c is None:
        return tail.emit(graph, "gemm", a, b, tail.others[0], alpha, 1)
    if tail.others:
        return None
    if factor := factor_of(Formula(tail.expression, ())):
        return tail.emit(graph, "gemm", a, b, c, alpha * factor, beta * factor)
    result = _linear(graph, tail.head, tail.expression)
    return None if result is None else result.reshape(tail.node.shape)


def _finish_layer(graph: Rewriter, tail: Tail) -> Array | None:
    operation, arguments = tail.head.operation, list(tail.head.arguments)
    activation = arguments[_ACTIVATION[operation]]
    if operation == "linear" and arguments[_RESIDUAL] is not None:
        return None
    vectors = tail.vectors(_CHANNELS[operation])
    if not tail.others:
        if activation and tail.expression(activation).size > MAX_TERMS:
            return None
        arguments[_ACTIVATION[operation]] = tail.expression(activation or X)
    elif (
        not activation
        and vectors
        and (folded := _folded(graph, tail.head, tail.expression, vectors))
    ):
        arguments[_WEIGHT], arguments[_BIAS] = folded
    elif tail.expression not in SUMS:
        return None
    elif not activation and arguments[_BIAS] is None and vectors:
        arguments[_BIAS] = vectors[0]
    elif operation == "linear":
        arguments[_RESIDUAL] = broadcast_to(tail.others[0], tail.head.shape)
    else:
        return None
    return tail.emit(graph, operation, *arguments)


def _folded(
    graph: Rewriter, layer: Node, expression: Expression, vectors: list[Array]
) -> tuple[Any, Array] | None:
    """The weight and the bias that take in a scale and a shift of each channel: a batch norm."""
    weight, bias = layer.arguments[_WEIGHT], layer.arguments[_BIAS]
    if not all(graph.is_constant(x) for x in (*vectors, bias) if x is not None):
        return None
    line = _line(expression, 0 if bias is None else bias, vectors)
    if line is None or layer.dtype.itemsize < 4:
        return None
    scale, shift = (frozen(each.astype(layer.dtype)) for each in line)
    if (scale != 1).any():
        if not graph.is_constant(weight) or weight.dtype != scale.dtype:
            return None
        weight = graph.constants.derive(_scaled, weight, scale)
    return weight, shift


def _scaled(weight: Array, scale: Array) -> Array:
    return weight * scale.reshape(-1, *[1] * (weight.ndim - 1))


def _line(expression: Expression, start: Any, vectors: list[Any]) -> list[Array] | None:
    """The slope of an expression that is linear in its first input, and its value at the start."""
    inputs: list[Any] = [
        (1.0, np.asarray(start, float)),
        *((None, x.astype(float)) for x in vectors),
    ]
    try:
        with np.errstate(all="ignore"):
            slope, value = expression.evaluate(inputs, lambda number: (None, number), _with_slope)
    except ArithmeticError:
        return None
    line = np.broadcast_arrays(slope, value, vectors[0])[:2]
    return [*line] if slope is not None and all((abs(each) < 1e30).all() for each in line) else None


def _with_slope(name: str, *operands: tuple[Any, Any]) -> tuple[Any, Any]:
    """Terms that do not depend on the first input have no slope."""
    slopes, values = zip(*operands, strict=True)
    function: Callable[..., Any] = primitives.PRIMITIVES[name].function
    varying = [slope is not None for slope in slopes]
    if not any(varying):
        return None, function(*values)
    if name in ("add", "subtract", "negative"):
        return function(*(0.0 if slope is None else slope for slope in slopes)), function(*values)
    if (name == "multiply" and not all(varying)) or (name == "divide" and not varying[1]):
        factors = (value if slope is None else slope for slope, value in operands)
        return function(*factors), function(*values)
    raise ArithmeticError("not linear")
