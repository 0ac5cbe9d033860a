"""Integer steps round a product of bytes join the floating-point passes next to them.

Each is exact in float32, as the ranges of its numbers show.
"""

import math
from itertools import product

import numpy as np

from kernport import Array, Expression, primitives
from kernport.dtypes import FLOAT32
from kernport_graph.passes.formulas import Formula, X, Y, precision_of
from kernport_graph.passes.rewriter import Node, Rewriter
from kernport_graph.passes.views import same_view
from kernport_graph.sizes import same

Range = tuple[float, float]

_EXACT_IN_FLOAT32 = 1 << 24
_ANYTHING = -math.inf, math.inf
_MAX_DEPTH = 4

#: Their extremes lie at the extremes of their operands.
_MONOTONIC = {"add", "subtract", "multiply", "minimum", "maximum"}


def shorten_quantized(graph: Rewriter) -> None:
    graph.apply(_shortened, "copy")


def _shortened(graph: Rewriter, cast: Node) -> Array | None:
    if (step := _source(graph, cast.arguments[0], cast, "elementwise")) is None:
        return None
    if step.dtype == np.uint8 and cast.dtype == np.int8:
        return _signed_at_once(graph, step)
    expression, operands = formula = Formula.of(step)
    if step.dtype != np.int32 or cast.dtype != FLOAT32 or expression not in (X + Y, X - Y):
        return None
    # Such as taking the zero points out of a product, just before it is scaled.
    reach = sum(max(map(abs, _range(graph, x, _MAX_DEPTH))) for x in operands)
    return formula.emit(graph, cast) if reach <= _EXACT_IN_FLOAT32 else None


def _signed_at_once(graph: Rewriter, shift: Node) -> Array | None:
    """Floats that are cut to uint8 and then moved to int8 go to int8 in one step."""
    expression, operands = Formula.of(shift)
    if expression is not X - Y or _range(graph, operands[1], 0) != (128, 128):
        return None
    cast = _source(graph, operands[0], shift, "copy")
    if cast is None or (x := cast.arguments[0]).dtype != FLOAT32:
        return None
    low, high = _range(graph, x, 1)
    if low < 0 or high > 255:
        return None
    signed = Expression("floor", X) - 128
    return graph.emit("elementwise", (signed, x), shift.shape, np.dtype(np.int8))


def _source(graph: Rewriter, x: Array, reader: Node, operation: str) -> Node | None:
    node = graph.producer(x, operation)
    if node is None or not graph.can_move(node, reader) or not same(x.shape, reader.shape):
        return None
    return node if same_view(x, node.out) else None


def _range(graph: Rewriter, x: Array, depth: int) -> Range:
    """Bounds on an array's values other than NaN, from its dtype and the last few calls."""
    if graph.is_constant(x):
        return (float(x.min()), float(x.max())) if x.size else _ANYTHING
    low, high = _ANYTHING
    node = graph.producer(x) if depth else None
    if node and node.operation == "gemm":
        low, high = _range_of_product(graph, node)
    elif node and node.operation in ("copy", "elementwise") and precision_of(node) == x.dtype:
        expression, operands = Formula.of(node)
        ranges = [_range(graph, each, depth - 1) for each in operands]
        low, high = expression.evaluate(ranges, lambda number: (number, number), _step)
    if x.dtype.kind not in "iu":
        return low, high
    limits = np.iinfo(x.dtype)
    return (low, high) if limits.min <= low and high <= limits.max else (limits.min, limits.max)


def _step(name: str, *ranges: Range) -> Range:
    if name not in _MONOTONIC:
        return _ANYTHING
    with np.errstate(all="ignore"):
        corners = [primitives.apply(name, *map(float, corner)) for corner in product(*ranges)]
    return _ANYTHING if np.isnan(corners).any() else (min(corners), max(corners))


def _range_of_product(graph: Rewriter, gemm: Node) -> Range:
    a, b, c, alpha, _ = gemm.arguments
    if not (a.dtype == b.dtype == np.int8 and graph.is_constant(b) and c is None and alpha == 1):
        return _ANYTHING
    reach = 128 * 128 * b.shape[-2]
    if reach > _EXACT_IN_FLOAT32 // 2:
        reach = 128 * int(np.abs(b, dtype=np.int16).sum(-2, np.int64).max(initial=0))
    return -reach, reach
