"""Results are written where a concat or a transposing copy would have put them.

That leaves buffers with several writers, which no rule sees through, so this comes last.
"""

from itertools import accumulate

import kernport as kp
from kernport import Array
from kernport_graph.graph import Graph
from kernport_graph.passes.rewriter import Node, Rewriter
from kernport_graph.passes.views import is_whole, restrided, same_view
from kernport_graph.sizes import same


def place_results(graph: Rewriter) -> Graph:
    placed: dict[Node, list[bool]] = {}
    # Backwards, so that a concat has found its own place before its parts look for theirs.
    for node in [*graph.nodes("concat", "copy")][::-1]:
        if not node.is_effect and 0 not in node.shape and graph.may_split(node):
            placed[node] = [_place(graph, node, *move) for move in _destinations(node).items()]

    calls = []
    for node in graph.nodes():
        if not any(placed.get(node, ())):
            calls.append(node.call)
            continue
        for (at, out), done in zip(_destinations(node).items(), placed[node], strict=True):
            if not done:
                x = node.arguments[at]
                calls.append(kp.Call("copy", (x,), out.shape, out.dtype, out, node.label))
    return Graph(graph.inputs, calls, graph.outputs)


def _destinations(node: Node) -> dict[int, Array]:
    """Where each array goes, by its place among the arguments."""
    if node.operation == "copy":
        return {0: node.out}
    (axis, *parts), out = node.arguments, node.out
    starts = accumulate((x.shape[axis] * out.strides[axis] for x in parts), initial=0)
    views = (restrided(out, x.shape, out.strides, at) for x, at in zip(parts, starts, strict=False))
    return dict(enumerate(views, 1))


def _place(graph: Rewriter, reader: Node, at: int, destination: Array) -> bool:
    node = graph.producer(x := reader.arguments[at])
    if node is None or x.dtype != destination.dtype or not same(x.shape, destination.shape):
        return False
    if node.operation == "attention" and x.ndim == 4 and same_view(x.swapaxes(1, 2), node.out):
        return destination.contiguous and graph.relocate(node, destination.swapaxes(1, 2))
    if not is_whole(x) or not destination.contiguous:
        return False
    return graph.relocate(node, destination.reshape(node.shape))
