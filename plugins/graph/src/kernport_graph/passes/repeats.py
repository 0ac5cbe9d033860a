"""A call that repeats an earlier one reads that one's result."""

from collections.abc import Hashable

from kernport import Array
from kernport_graph.passes.rewriter import Node, Rewriter


def merge_repeats(graph: Rewriter) -> None:
    seen: dict[Hashable, Node] = {}

    def earlier_result(graph: Rewriter, node: Node) -> Array | None:
        if node.is_effect:
            return None
        key = node.operation, node.shape, node.dtype, *map(graph.key, node.arguments)
        earlier = seen.get(key)
        if earlier and not earlier.is_dead and graph.can_move(earlier, node):
            return earlier.out
        seen[key] = node
        return None

    graph.apply(earlier_result)
