"""Recognises attention: `softmax(q @ kᵀ * scale + mask) @ v`, with any number of masks."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

import kernport as kp
from kernport import Array, Expression
from kernport_graph.graph import Source, Tensor
from kernport_graph.passes.formulas import BOOL, Formula, X, Y, factor_of, number_of, with_numbers
from kernport_graph.passes.masks import (
    SWALLOWING_PEAK,
    Masking,
    combined,
    is_causal,
    row_peaks,
    swallows,
    visible_keys,
)
from kernport_graph.passes.rewriter import Node, Rewriter
from kernport_graph.passes.views import broadcast_to, same_view, through
from kernport_graph.sizes import same

_MAX_STEPS = 6
_NAN_TO_ZERO = Expression("where", Expression("not_equal", X, X), 0, X)
_TIMES_ZERO_FOR_NAN = Expression("where", Expression("not_equal", X, X), Y * 0, X)
_NAN_UNLESS_FINITE = X + (Y - Y)


class _Scores(NamedTuple):
    q: Array
    k_transposed: Array
    scale: float
    maskings: tuple[Masking, ...]


def recognize_attention(graph: Rewriter) -> None:
    graph.apply(_attention, "gemm")


def _attention(graph: Rewriter, node: Node) -> Array | None:
    weights, v, addend, alpha, _ = node.arguments
    if addend is not None or alpha != 1 or node.out.ndim > 4:
        return None
    softmax = _source(graph, weights, node)
    guard = with_numbers(graph, softmax)
    is_guarded = guard is not None and guard.expression is _NAN_TO_ZERO
    if guard and is_guarded:
        softmax = softmax and _source(graph, guard.operands[0], softmax)
    if softmax is None or softmax.operation != "softmax":
        return None
    if softmax.arguments[1] != softmax.out.ndim - 1 or not same(
        softmax.shape[:-1], node.shape[:-1]
    ):
        return None
    scores = _scores(graph, softmax.arguments[0], softmax, _MAX_STEPS)
    if scores is None or not math.isfinite(scores.scale):
        return None
    operands = scores.q, scores.k_transposed, *(each.mask for each in scores.maskings)
    if softmax.epoch != node.epoch and not all(map(graph.is_steady, operands)):
        return None
    if any(x.dtype != node.dtype for x in (scores.q, scores.k_transposed, v)):
        return None
    stack = (1, 1, *node.shape[:-2])[-2:]
    q, k, v = (broadcast_to(x, (*stack, *x.shape[-2:])) for x in (*operands[:2], v))
    if 0 in q.shape or 0 in v.shape:
        return None
    attend = partial(kp.attention, q, k.swapaxes(2, 3), v, scale=scores.scale)
    if is_causal(graph, scores.maskings, softmax):
        result = attend(causal=True)
    elif (seen := visible_keys(graph, scores.maskings)) is not None:
        result = attend(mask=seen)
    else:
        result = _masked(attend, v, scores.maskings, is_guarded)
    if is_guarded:  # It makes zeros of the weights in a row with a score that is NaN or infinite.
        result = kp.elementwise(_TIMES_ZERO_FOR_NAN, result, kp.mean(v, 2, keepdims=True))
    return result.reshape(node.shape)


def _masked(
    attend: Callable[..., Array], v: Array, maskings: Sequence[Masking], is_guarded: bool
) -> Array:
    """`kp.attention` hides what -inf or False marks, and gives zeros for a row of nothing else.

    Written out, such a row gives NaN. One that a finite fill hides weighs the values by the masks.
    """
    hiding = [each if each.fill is None else each._replace(fill=-math.inf) for each in maskings]
    if (mask := combined(hiding, v.dtype)) is None:
        return attend()
    has_finite_fill = any(each.fill not in (None, -math.inf) for each in maskings)
    if is_guarded and not has_finite_fill:
        return attend(mask=mask)
    total, peaks = row_peaks(combined(maskings, v.dtype), v.dtype)
    if total.dtype == BOOL:
        return kp.elementwise(_NAN_UNLESS_FINITE, attend(mask=total), peaks)
    # An added mask can bring the NaN along, and all the layers that share it share that work.
    total = total if is_guarded else kp.elementwise(_NAN_UNLESS_FINITE, total, peaks)
    if not has_finite_fill:
        return attend(mask=total)
    result, sees_nothing = attend(mask=mask), kp.less(peaks, SWALLOWING_PEAK)
    if len(maskings) == 1:
        return kp.where(sees_nothing, kp.mean(v, 2, keepdims=True), result)
    # With a length of zero, which is usual, no value is read.
    lengths = kp.where(kp.less(kp.min(peaks), SWALLOWING_PEAK), v.shape[2], np.int32(0))
    zero = Tensor.new((), v.dtype, Source(partial(np.zeros, (), v.dtype), ()))
    q, k = (broadcast_to(zero, (*x.shape[:3], 1)) for x in (result, v))
    by_masks = kp.attention(q, k, v, mask=total, lengths=broadcast_to(lengths, v.shape[:1]))
    return kp.where(sees_nothing, by_masks, result)


def _source(graph: Rewriter, x: Array, reader: Node) -> Node | None:
    """The call that makes just this operand, for just this reader, in the reader's precision."""
    node = graph.absorbable(x, reader)
    return node if node and node.dtype == reader.dtype and same_view(x, node.out) else None


def _scores(graph: Rewriter, x: Array, reader: Node, steps: int) -> _Scores | None:
    node = _source(graph, x, reader)
    if node is None or steps == 0 or not same(node.shape, reader.shape):
        return None
    if node.operation == "gemm":
        q, k, addend, alpha, beta = node.arguments
        if addend is not None and (beta != 1 or addend.dtype != node.dtype):
            return None
        (q, q_scale), (k, k_scale) = _unscaled(graph, q, node), _unscaled(graph, k, node)
        maskings = () if addend is None else (Masking(addend),)
        return _Scores(q, k, alpha * q_scale * k_scale, maskings)
    if (formula := with_numbers(graph, node)) is None:
        return None
    if (factor := factor_of(formula)) is not None:
        found = _scores(graph, formula.operands[0], node, steps - 1)
        return found._replace(scale=found.scale * factor) if found and not found.maskings else None
    for before, masking in _maskings(formula, node):
        if found := _scores(graph, before, node, steps - 1):
            return found._replace(maskings=(*found.maskings, masking))
    return None


def _maskings(formula: Formula, node: Node) -> list[tuple[Array, Masking]]:
    """The ways to read a formula as scores and a mask."""
    expression, operands = formula
    if expression is X + Y and operands[0].dtype == operands[1].dtype:
        return [(scores, Masking(mask)) for scores, mask in (operands, operands[::-1])]
    if expression.name != "where" or expression.operands[0] is not X or operands[0].dtype != BOOL:
        return []
    keeps = expression.operands[1] is Y
    scores, other = expression.operands[1:][:: 1 if keeps else -1]
    fill = number_of(other)
    if scores is not Y or fill is None:
        return []
    return [(operands[1], Masking(operands[0], fill, keeps))] if swallows(fill, node.dtype) else []


def _unscaled(graph: Rewriter, x: Array, reader: Node) -> tuple[Array, float]:
    node = graph.absorbable(x, reader)
    formula = with_numbers(graph, node)
    if not (node and formula and (factor := factor_of(formula))):
        return x, 1.0
    source = through(x, node.out, formula.operands[0])
    return (broadcast_to(source, x.shape), factor) if source.dtype == x.dtype else (x, 1.0)
