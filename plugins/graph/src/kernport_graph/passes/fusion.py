"""Chains of elementwise calls and casts become one pass over memory."""

from itertools import chain

import numpy as np

from kernport import Array, Expression
from kernport.dtypes import DType, is_float, promote
from kernport.ownership import frozen
from kernport.primitives import COMPARISONS
from kernport_graph.passes.formulas import (
    BOOL,
    Formula,
    Inputs,
    is_number,
    precision,
    precision_of,
    result_type,
)
from kernport_graph.passes.rewriter import Node, Rewriter
from kernport_graph.passes.views import NoSuchView, has_dense_rows, through
from kernport_graph.sizes import same

#: A longer chain is cut. It would gain little, and run short of registers and streams.
MAX_OPERANDS, MAX_TERMS = 24, 192

_FUSABLE = "elementwise", "copy"


def fuse_elementwise(graph: Rewriter) -> None:
    graph.apply(_fused, *_FUSABLE)


def fuse_functions(graph: Rewriter) -> None:
    """Only chains of one array and constant numbers, which other passes then see as one step."""
    graph.apply(_fused_function, "elementwise")


def fuse_constants(graph: Rewriter) -> None:
    """Only chains of constants, such as weights being dequantized, which then fold in one step."""
    graph.apply(_fused_constants, *_FUSABLE)


def _fused_function(graph: Rewriter, node: Node) -> Array | None:
    sources = (_sources(graph, node, x) for x in node.operands)
    variables = {id(getattr(x, "storage", x)) for x in chain(*sources) if not is_number(graph, x)}
    return _fused(graph, node, 1) if len(variables) <= 1 else None


def _sources(graph: Rewriter, node: Node, x: Array) -> list[Array]:
    producer = graph.absorbable(x, node, *_FUSABLE)
    return producer.operands if producer else [x]


def _fused_constants(graph: Rewriter, node: Node) -> Array | None:
    sources = (_sources(graph, node, x) for x in node.operands)
    return _fused(graph, node) if all(map(graph.is_constant, chain(*sources))) else None


def _fused(graph: Rewriter, node: Node, variables: int = MAX_OPERANDS) -> Array | None:
    producers = [_inlinable(graph, node, x) for x in node.operands]
    if not any(producers):
        return None
    # One call computes in one precision. Logic on truth values goes with any.
    numbers = (precision_of(each) for each in (node, *producers) if each)
    number = next((each for each in numbers if each != BOOL), BOOL)
    inputs, (outer, operands) = Inputs(graph), Formula.of(node)
    inner = [
        _inlined(each, x, inputs, number) if each else None
        for each, x in zip(producers, operands, strict=True)
    ]
    if not any(inner):
        return None
    expression = outer(*(term or inputs(x) for term, x in zip(inner, operands, strict=True)))
    if len(inputs.operands) > MAX_OPERANDS or expression.size > MAX_TERMS:
        return None
    if sum(not is_number(graph, x) for x in inputs.operands) > variables:
        return None
    dtypes = tuple(x.dtype for x in inputs.operands)
    if precision(node.dtype, *dtypes) != number:
        return None
    # Only floats are widened as they are read. Each step on integers has its operands' dtype.
    if not is_float(number) and not {*dtypes} <= {number, BOOL}:
        return None
    return Formula(expression, inputs.operands).emit(graph, node)


def _inlinable(graph: Rewriter, node: Node, x: Array) -> Node | None:
    """The producer of an operand, if its work is neither repeated nor slowed in the reader."""
    producer = graph.absorbable(x, node, *_FUSABLE)
    if producer is None or not same(x.size, node.out.size) or not has_dense_rows(x):
        return None
    if any(same(stride, 0) and size != 1 for size, stride in zip(x.shape, x.strides, strict=True)):
        return None
    return None if _narrows(producer) else producer


def _narrows(node: Node) -> bool:
    """Whether storing the result is itself a conversion that loses something."""
    dtypes = [x.dtype for x in node.operands]
    if is_float(node.dtype):
        return promote(node.dtype, *filter(is_float, dtypes)) != node.dtype or (
            node.dtype.itemsize < 4 and any(each.kind in "iu" for each in dtypes)
        )
    return node.dtype != BOOL and promote(node.dtype, *dtypes) != node.dtype


def _inlined(producer: Node, view: Array, inputs: Inputs, number: DType) -> Expression | None:
    """The view's values as they would have been stored, in terms of the producer's operands."""
    if precision_of(producer) not in (number, BOOL):
        return None
    expression, operands = Formula.of(producer)
    computed = result_type(expression, tuple(x.dtype for x in operands), number)
    if computed is None:
        return None
    try:
        operands = [through(view, producer.out, x) for x in operands]
    except NoSuchView:
        return None
    expression = expression(*map(inputs, operands))
    if producer.dtype == BOOL:
        return (
            expression if expression.name in COMPARISONS else Expression("not_equal", expression, 0)
        )
    if computed == BOOL:
        one, zero = (inputs(frozen(np.array(each, number))) for each in (1, 0))
        return Expression("where", expression, one, zero)
    return expression
