"""What a written-out attention does to its scores, in the forms that `kp.attention` takes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import kernport as kp
from kernport import Array
from kernport.dtypes import DType
from kernport_graph.graph import Tensor
from kernport_graph.passes.rewriter import Node, Rewriter
from kernport_graph.passes.views import reshaped
from kernport_graph.sizes import same

#: A score that gets this in its place has no weight beside any other.
_SWALLOWS_SCORES = -1e30
#: In float32, scores vanish from a row in which the masks add less than this to each.
SWALLOWING_PEAK = -1e20


class Masking(NamedTuple):
    """With no fill, the mask is added to the scores. With one, it says which scores are kept."""

    mask: Array
    fill: float | None = None
    keeps: bool = True


def swallows(fill: float, dtype: DType) -> bool:
    return fill == -math.inf or (fill <= _SWALLOWS_SCORES and dtype.itemsize <= 4)


def combined(maskings: Sequence[Masking], dtype: DType) -> Array | None:
    """What the maskings would make of scores that are all zero."""
    if len(maskings) == 1 and maskings[0].fill == -math.inf:
        return maskings[0].mask if maskings[0].keeps else kp.equal(maskings[0].mask, False)
    total = None
    for mask, fill, keeps in maskings:
        if fill is None:
            total = mask if total is None else kp.add(total, mask)
        else:
            number: type[np.generic] = dtype.type
            choices = number(0) if total is None else total, number(fill)
            total = kp.where(mask, *choices[:: 1 if keeps else -1])
    return total


def row_peaks(mask: Array, dtype: DType) -> tuple[Array, Array]:
    """The mask without its repeats, and the most that it adds to a score in each row."""
    mask = reshaped(mask, (1, *mask.shape), (1, *mask.shape))[0] if mask.ndim else mask[None]
    added = kp.where(mask, *np.array([0, -np.inf], dtype)) if mask.dtype == bool else mask
    return mask, kp.max(added, -1, keepdims=True)


def visible_keys(graph: Rewriter, maskings: Sequence[Masking]) -> Array | None:
    """The keys that each query sees, if that is known now and each sees some."""
    match maskings:
        case [Masking(mask, float(), keeps)] if graph.is_constant(mask) and mask.ndim:
            seen = mask if keeps else graph.constants.derive(np.logical_not, mask)
            return seen if seen.any(-1).all() else None
    return None


def is_causal(graph: Rewriter, maskings: Sequence[Masking], scores: Node) -> bool:
    """Whether all they do is hide the later keys from queries that are the last of those keys."""
    if len(maskings) != 1:
        return False
    (mask, fill, keeps), (queries, keys) = maskings[0], (1, *scores.shape)[-2:]
    if not same(mask.shape[-2:], (queries, keys)):
        return False
    if (table := _table_of(graph, mask)) is None:
        return False
    rows, columns = table.shape[-2:]
    seen = np.tri(rows, columns, columns - rows, bool)
    if fill is not None:
        return bool((table == (seen == keeps)).all())
    nearest = float(table[..., ~seen].max(initial=-math.inf))
    return not table[..., seen].any() and swallows(nearest, scores.dtype)


def _table_of(graph: Rewriter, mask: Array) -> Any:
    """The mask if constant, or a constant square if it is its `[keys - queries:keys, :keys]`."""
    queries, keys = mask.shape[-2:]
    if not isinstance(mask, Tensor):
        return mask if graph.is_constant(mask) and queries <= keys else None
    if not (source := mask.storage.source) or source.sizes or not graph.is_steady(mask):
        return None
    table = source.function()
    *stack, row, column = mask.strides
    is_corner = (
        table.shape[-2:] == (math.isqrt(table.size),) * 2
        and all(same(n, 1) or same(step, 0) for n, step in zip(mask.shape, stack, strict=False))
        and same((row, column, mask.offset), (*table.strides[-2:], (keys - queries) * row))
    )
    return table if is_corner else None
