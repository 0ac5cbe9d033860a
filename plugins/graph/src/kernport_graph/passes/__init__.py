"""Rewrites a traced graph into fewer and quicker calls that give the same results."""

from collections.abc import Callable, Sequence

import kernport as kp
from kernport_graph.graph import Graph
from kernport_graph.passes.attention import recognize_attention
from kernport_graph.passes.constant_folding import fold_constants
from kernport_graph.passes.constants import Constants
from kernport_graph.passes.copies import read_through_copies, write_through_copies
from kernport_graph.passes.functions import recognize_functions
from kernport_graph.passes.fusion import fuse_constants, fuse_elementwise, fuse_functions
from kernport_graph.passes.layout import keep_channels_last
from kernport_graph.passes.norms import recognize_norms
from kernport_graph.passes.packing import pack_weights, share_products
from kernport_graph.passes.placing import place_results
from kernport_graph.passes.products import finish_products, gemm_to_linear
from kernport_graph.passes.quantized import shorten_quantized
from kernport_graph.passes.renaming import rename_overwritten
from kernport_graph.passes.repeats import merge_repeats
from kernport_graph.passes.rewriter import Rewriter
from kernport_graph.passes.shape_folding import fold_shapes

__all__ = ["PASSES", "Constants", "Rewriter", "optimize"]

Pass = Callable[[Rewriter], None]

PASSES: list[Pass] = [
    read_through_copies,
    fuse_constants,
    fold_constants,
    merge_repeats,
    shorten_quantized,
    fuse_functions,
    recognize_functions,
    recognize_norms,
    recognize_attention,
    fold_constants,
    merge_repeats,
    gemm_to_linear,
    finish_products,
    keep_channels_last,
    share_products,
    pack_weights,
    fuse_elementwise,
    fold_shapes,
    write_through_copies,
]


def optimize(
    graph: Graph,
    constants: Constants | None = None,
    passes: Sequence[Pass] = PASSES,
    device: kp.Device = kp.HOST,
) -> Graph:
    """Graphs that are given the same `Constants` share their folded and packed weights."""
    rewriter = Rewriter(rename_overwritten(graph), constants or Constants(), device)
    for each in passes:
        each(rewriter)
    return place_results(rewriter)
