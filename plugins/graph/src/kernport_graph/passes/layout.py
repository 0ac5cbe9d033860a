"""Convolutions by constant filters keep their channels last, and so does what lies between them.

Each such call gives its readers a transposed view, so nothing is copied until some reader needs the
channels first.
"""

from functools import partial

from kernport import Array
from kernport.dtypes import is_float
from kernport_graph.passes.formulas import SUMS, X
from kernport_graph.passes.rewriter import Node, Rewriter
from kernport_graph.passes.tails import Tail, absorb_tail
from kernport_graph.passes.views import has_dense_rows
from kernport_graph.passes.weights import weights_of
from kernport_graph.sizes import same

_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_FEWEST_CHANNELS = 8  # Vectors run along them, and would be mostly empty.


def keep_channels_last(graph: Rewriter) -> None:
    graph.apply(
        partial(_rewritten, set(graph.nodes())), "conv2d", "pool2d", "elementwise", "concat"
    )


def _rewritten(original: set[Node], graph: Rewriter, node: Node) -> Array | None:
    if len(node.shape) != 4:
        return None
    if node not in original:
        is_tail = node.operation == "elementwise"
        return absorb_tail(graph, node, _finished, "conv2d_nhwc") if is_tail else None
    if (made := _with_channels_last(graph, node)) is None:
        return None
    shape = tuple(node.shape[axis] for axis in _TO_LAST)
    return graph.emit(*made, shape, node.dtype).transpose(_TO_FIRST)


def _with_channels_last(graph: Rewriter, node: Node) -> tuple[str, tuple[object, ...]] | None:
    if node.operation == "conv2d":
        x, weight, bias, window, groups, activation = node.arguments
        are_floats = is_float(x.dtype) and is_float(weight.dtype) and node.dtype.itemsize <= 4
        per_vector = groups if groups == len(weight) == x.shape[1] else len(weight) // groups
        if not (graph.is_constant(weight) and weight.size and are_floats):
            return None
        if per_vector < _FEWEST_CHANNELS:
            return None
        filters = graph.constants.derive(weights_of, weight.transpose(_TO_LAST))
        return "conv2d_nhwc", (_last(x), filters, bias, None, window, groups, activation)
    if node.is_effect or not any(map(_has_channels_last, node.operands)):
        return None
    first, *rest = node.arguments
    if node.operation == "pool2d":
        return "pool2d_nhwc", (first, _last(rest[0]), rest[1])
    if node.operation == "concat":
        return "concat", (_TO_LAST.index(first), *map(_last, rest))
    return "elementwise", (first, *(_last(x) if x.ndim else x for x in rest))


def _finished(graph: Rewriter, tail: Tail) -> Array | None:
    """A residual and the activation after it become part of the convolution."""
    x, filters, bias, residual, window, groups, activation = tail.head.arguments
    if not tail.others:
        activation = tail.expression(activation or X)
    elif tail.expression in SUMS and residual is None and activation is None:
        if not same((residual := tail.others[0]).shape, tail.head.shape) or 0 in residual.strides:
            return None
    else:
        return None
    return tail.emit(graph, "conv2d_nhwc", x, filters, bias, residual, window, groups, activation)


def _has_channels_last(x: Array) -> bool:
    if x.ndim != 4 or same(x.shape[1], 1) or same(x.strides[3], 0):
        return False
    return same(x.strides[1], x.dtype.itemsize) and not has_dense_rows(x)


def _last(x: Array) -> Array:
    return x[(None,) * (4 - x.ndim)].transpose(_TO_LAST)
