"""What both attention kernels know: which keys a query sees, and what is done to its scores."""

from typing import NamedTuple

import numpy as np

from kernport_jit.kernels.indices import read_index
from kernport_jit.language import (
    Array,
    Operand,
    Pointer,
    Span,
    Value,
    Var,
    add_lanes,
    any_lane,
    is_finite,
    loop,
    maximum,
    minimum,
    require,
    spans,
    target,
    when,
    where,
    whole_spans,
    zeros,
)
from kernport_jit.language.functions import tanh

#: The widest head. It bounds the scratch memory, which is on the stack.
MAX_WIDTH = 256


class Query(NamedTuple):
    """Where it is in q, and the keys from `start` to `stop` that it sees."""

    place: tuple[Value, Value, Value]
    start: Value
    stop: Value

    def sees(self, key: Value, mask: Array | None) -> Value:
        within = (self.start <= key) & (key < self.stop)
        return within if mask is None else within & attends(mask.at(*self.place, key)[0])


class Group:
    """The queries that share one head of keys, token by token and within that head by head.

    A query sees keys fewer than `behind` places before its own, and fewer than `ahead` after.
    """

    def __init__(
        self, index: Value, q: Array, k: Array, lengths: Array, behind: Value, ahead: Value
    ) -> None:
        self.entry, self.head = divmod(index, k.shape[1])
        self._tokens, self._heads = q.shape[2], q.shape[1] // k.shape[1]
        self._length, self._behind, self._ahead = read_index(lengths, self.entry), behind, ahead
        require((self._length >= 0) & (self._length <= k.shape[2]))

    @staticmethod
    def size(q: Array, k: Array) -> Value:
        return q.shape[2] * (q.shape[1] // k.shape[1])

    def __getitem__(self, index: Value) -> Query:
        """Past the end, the last query again."""
        token, head = divmod(minimum(index, self._tokens * self._heads - 1), self._heads)
        own = self._length - self._tokens + token
        start, stop = (self._within(own + step) for step in (1 - self._behind, self._ahead))
        return Query((self.entry, self.head * self._heads + head, token), start, stop)

    def _within(self, key: Value) -> Value:
        return minimum(maximum(key, 0), self._length)


def cap_scores(scores: Pointer, count: Operand, cap: Value) -> None:
    with when(cap != 0.0):
        for start in loop(0, count, target().lanes):
            span = Span(start, target().lanes)
            scores[span] = tanh(scores[span] / cap) * cap


def attends(entries: Value) -> Value:
    return entries != (0 if entries.type.is_integer else -np.inf)


def masked(scores: Value, entries: Value) -> Value:
    """A hidden key's score may be NaN or infinite, so adding -inf to it would not do."""
    return where(attends(entries), scores if entries.type.is_integer else scores + entries, -np.inf)


def all_finite(row: Pointer, width: Value) -> Value:
    """Whether a row of values can be hidden by a weight of zero. A huge one may count as not."""
    total = Var(zeros(target().lanes))
    for span in spans(width, unroll=4):
        total.value += add_lanes(row[span], target().lanes)
    return ~any_lane(~is_finite(total.value))


def mask_scores(
    scores: Pointer, first: Value, count: Value, query: Query, mask: Array | None
) -> None:
    """`scores` holds one query's, for so many keys from the first."""
    if mask is not None:
        entries, lanes = mask.at(*query.place, first), target().lanes
        in_vectors = where(mask.strides[3] == entries.element.size, count - count % lanes, 0)
        for span in whole_spans(in_vectors):
            scores[span] = masked(scores[span], entries[span])
        for key in loop(in_vectors, count):
            scores[key] = masked(scores[key], entries.every(mask.strides[3])[key])
    for start, stop in (
        (0, minimum(query.start - first, count)),
        (maximum(query.stop - first, 0), count),
    ):
        for key in loop(start, stop):
            scores[key] = -np.inf


def normalizer(total: Value) -> Value:
    """A total is at least 1, the peak's own power, unless every key was masked."""
    return 1.0 / maximum(1.0, total)
