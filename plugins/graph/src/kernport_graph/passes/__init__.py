"""Rewrites a traced graph into fewer and quicker calls that give the same results."""

from collections.abc import Callable, Sequence

from kernport_graph.graph import Graph
from kernport_graph.passes.constant_folding import fold_constants
from kernport_graph.passes.constants import Constants
from kernport_graph.passes.copies import read_through_copies, write_through_copies
from kernport_graph.passes.fusion import fuse_elementwise
from kernport_graph.passes.repeats import merge_repeats
from kernport_graph.passes.rewriter import Rewriter

__all__ = ["PASSES", "Constants", "Rewriter", "optimize"]

Pass = Callable[[Rewriter], None]

PASSES: list[Pass] = [
    read_through_copies,
    fold_constants,
    merge_repeats,
    fuse_elementwise,
    write_through_copies,
]


def optimize(
    graph: Graph, constants: Constants | None = None, passes: Sequence[Pass] = PASSES
) -> Graph:
    """Graphs that are given the same `Constants` share their folded and packed weights."""
    rewriter = Rewriter(graph, constants or Constants())
    for each in passes:
        each(rewriter)
    return rewriter.finished()
