"""Calls on constants alone are made once, now."""

from typing import Any

import numpy as np

import kernport as kp
from kernport.backend import FALLBACK
from kernport.dtypes import DType
from kernport.views import Shape
from kernport_graph.passes.rewriter import Node, Rewriter
from kernport_graph.passes.views import is_symbolic

#: A result may be larger than its operands up to this size. Past it, memory is worth more.
_MAX_GROWN_ELEMENTS = 1 << 18


def fold_constants(graph: Rewriter) -> None:
    graph.apply(_fold)


def _fold(graph: Rewriter, node: Node) -> kp.Array | None:
    operands = node.operands
    if node.is_effect or not all(map(graph.is_constant, operands)):
        return None
    if is_symbolic(*node.shape, *node.arguments):
        return None
    if node.out.size > max(_MAX_GROWN_ELEMENTS, sum(x.size for x in operands)):
        return None
    if node.operation == "copy" and graph.is_output(node.out):
        return None
    return graph.constants.derive(
        _run, node.operation, tuple(map(int, node.shape)), node.dtype, *node.arguments
    )


def _run(operation: str, shape: Shape, dtype: DType, *arguments: Any) -> kp.Array:
    """By NumPy, which has nothing to compile for a call that is made once."""
    getattr(FALLBACK, operation)(*arguments, out=(out := np.empty(shape, dtype)))
    return out
