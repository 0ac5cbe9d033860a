"""Recognises `rms_norm` and `layer_norm` in their written-out forms, one step at a time."""

import math

from kernport import Array, Expression
from kernport_graph.passes.formulas import PRODUCTS, SUMS, Formula, X, Y, polynomial, with_numbers
from kernport_graph.passes.rewriter import Node, Rewriter
from kernport_graph.passes.tails import Tail, absorb_tail
from kernport_graph.passes.views import same_view
from kernport_graph.sizes import same


def recognize_norms(graph: Rewriter) -> None:
    graph.apply(_norm, "elementwise", "rms_norm")


def _norm(graph: Rewriter, node: Node) -> Array | None:
    if node.operation == "rms_norm":
        return _centered(graph, node)
    if (result := _root_mean_square(graph, node)) is not None:
        return result
    return absorb_tail(graph, node, _with_vectors, "rms_norm", "layer_norm")


def _root_mean_square(graph: Rewriter, node: Node) -> Array | None:
    """`x / sqrt(mean(x * x) + eps)`, or x times the reciprocal of that root."""
    expression, operands = Formula.of(node)
    if expression is X / Y:
        orders = [operands]
    elif expression in PRODUCTS:
        orders = [operands, operands[::-1]]
    else:
        return None
    for x, scale in orders:
        root = _formula_of(graph, scale)
        if root is None or (eps := _epsilon(root.expression, expression in PRODUCTS)) is None:
            continue
        if (mean := _mean_of(graph, root.operands[0], node)) is None:
            continue
        _, squares, axis = mean.arguments
        square = _formula_of(graph, squares)
        if square and square.expression is X * X and same_view(square.operands[0], x):
            return _emit(graph, node, "rms_norm", x, None, eps, axis)
    return None


def _epsilon(root: Expression, inverted: bool) -> float | None:
    if inverted:
        inverse, root = root, root.operands[-1]
        if inverse.size < 2 or inverse not in (1 / root, Expression("reciprocal", root)):
            return None
    match root.name == "sqrt" and polynomial(root.operands[0], X):
        case [eps, 1] if 0 <= eps < math.inf:
            return float(eps)
    return None


def _centered(graph: Rewriter, node: Node) -> Array | None:
    """`rms_norm(x - mean(x))`."""
    centered, weight, eps, axis = node.arguments
    difference = _formula_of(graph, centered)
    if difference is None or difference.expression is not X - Y:
        return None
    x, mean = difference.operands[0], _mean_of(graph, difference.operands[1], node)
    if mean is None or not same_view(mean.arguments[1], x) or mean.arguments[2] != axis:
        return None
    return _emit(graph, node, "layer_norm", x, weight, None, eps, axis)


def _emit(graph: Rewriter, node: Node, operation: str, x: Array, *options: object) -> Array | None:
    if not same(x.shape, node.shape) or x.dtype != node.dtype or not graph.is_steady(x):
        return None
    return graph.emit(operation, (x, *options), node.shape, node.dtype)


def _with_vectors(graph: Rewriter, tail: Tail) -> Array | None:
    """The weight and the bias that follow a norm."""
    x, *vectors, eps, axis = tail.head.arguments
    given = tail.vectors(axis)
    if not given or (len(vectors) == 2 and vectors[1] is not None):
        return None
    if tail.expression in PRODUCTS and vectors[0] is None:
        vectors[0] = given[0]
    elif tail.expression in SUMS and len(vectors) == 2:
        vectors[1] = given[0]
    else:
        return None
    return tail.emit(graph, tail.head.operation, x, *vectors, eps, axis)


def _formula_of(graph: Rewriter, x: Array) -> Formula | None:
    producer = graph.producer(x)
    return with_numbers(graph, producer) if producer and same_view(producer.out, x) else None


def _mean_of(graph: Rewriter, x: Array, like: Node) -> Node | None:
    mean = graph.producer(x, "reduce")
    if mean is None or mean.arguments[0] != "mean" or not same_view(mean.out, x):
        return None
    return mean if same(mean.arguments[1].shape, like.shape) else None
