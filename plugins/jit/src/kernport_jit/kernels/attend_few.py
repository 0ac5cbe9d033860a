"""Attention for a few queries, as in decoding, with the lanes along the width of a head.

Queries that share keys share their loads. Long contexts are cut into parts of a fixed size, each
of which leaves its weighted values, and then its peak score and its total of powers.
"""

import numpy as np

import kernport as kp
from kernport_jit.isa import Isa
from kernport_jit.kernel import Kernel
from kernport_jit.kernels.scores import Group, all_finite, cap_scores, mask_scores, normalizer
from kernport_jit.kernels.tiles import CHAIN, Accumulators, add_outer_product, dot_rows
from kernport_jit.language import (
    LOWEST,
    Array,
    Pointer,
    Span,
    Stored,
    Value,
    Var,
    add_lanes,
    ceil_div,
    constant,
    exp_of_negative,
    f32,
    fma,
    loop,
    maximum,
    minimum,
    reduce,
    scratch,
    spans,
    target,
    when,
    where,
    zeros,
)

KEYS_PER_TASK = 256


def part_size(out: kp.Array, isa: Isa) -> int:
    return int(out.shape[3] + -out.shape[3] % isa.lanes + 16)


@Kernel
def attend_few(
    task: Value,
    together: tuple[int],
    q: Array,
    k: Stored,
    v: Stored,
    mask: Array | None,
    lengths: Array,
    behind: Value,
    ahead: Value,
    scale: Value,
    cap: Value,
    out: Array,
) -> None:
    (count,), lanes, side = together, target().lanes, target().side
    rest, part = divmod(task, out.shape[3])
    index, run = divmod(rest, ceil_div(Group.size(q, k), count))
    group = Group(index, q, k, lengths, behind, ahead)
    queries = [group[run * count + each] for each in range(count)]
    first = maximum(part * KEYS_PER_TASK, queries[0].start)
    keys = maximum(minimum((part + 1) * KEYS_PER_TASK, queries[-1].stop) - first, 0)

    pitch = KEYS_PER_TASK + lanes
    scores = scratch(f32, count * pitch)
    for key in loop(0, keys, side):
        rows = [
            k.at(group.entry, group.head, first + minimum(key + i, keys - 1)) for i in range(side)
        ]
        # The values are needed next, and memory is idle while these keys are multiplied.
        later = [v.at(group.entry, group.head, first + key + i) for i in range(side)]
        products = dot_rows([q.at(*query.place) for query in queries], rows, q.shape[3], later)
        for at, row in enumerate(products):
            scores[Span(at * pitch + key, side)] = row * scale

    for which in loop(count):
        own, query = scores + which * pitch, group[run * count + which]
        cap_scores(own, keys, cap)
        mask_scores(own, first, keys, query, mask)
        statistics = out.at(*query.place, part) + (out.shape[4] - 2)
        statistics[0], statistics[1] = _to_powers(own, keys)

    for span in spans(v.shape[3], unroll=(4 if count < 4 else 2) if lanes <= 16 else 1):
        totals = Accumulators([[zeros(span.lanes)]] * count)
        for key in loop(keys):
            powers = [scores + (at * pitch + key) for at in range(count)]
            values = v.at(group.entry, group.head, first + key)[span]
            (k.at(group.entry, group.head, first + KEYS_PER_TASK + key) + span.start).prefetch()
            totals.sums = add_outer_product(totals.sums, powers, [values])
        for query, (total,) in zip(queries, totals.sums, strict=True):
            (out.at(*query.place, part) + span.start).store(total)

    # A hidden value has a weight of zero, which does not hide NaN or an infinity.
    hides = (first < queries[-1].start) | (first + keys > queries[0].stop) | (mask is not None)
    for which in loop(where(hides, count, 0)):
        own, query = scores + which * pitch, group[run * count + which]
        result = out.at(*query.place, part)
        with when(~all_finite(result, v.shape[3]), rare=True):
            for span in spans(v.shape[3]):
                seen = Var(zeros(span.lanes))
                for key in loop(keys):
                    with when(query.sees(first + key, mask)):
                        values = v.at(group.entry, group.head, first + key)[span]
                        seen.value = fma(own[key], values, seen.value)
                result[span] = seen.value


def _to_powers(scores: Pointer, count: Value) -> tuple[Value, Value]:
    """Replace scores by their powers, and give the peak and the total."""
    lanes = target().lanes
    scores[Span(count, lanes)] = -np.inf
    peaks, totals = Var(constant(f32.times(lanes), LOWEST)), Var(zeros(lanes))
    for key in loop(0, count, lanes):
        peaks.value = maximum(scores[Span(key, lanes)], peaks.value)
    peak = reduce(maximum, peaks.value)
    for key in loop(0, count, lanes):
        scores[Span(key, lanes)] = powers = exp_of_negative(scores[Span(key, lanes)] - peak)
        totals.value += powers
    return peak, add_lanes(totals.value)


@Kernel
def merge_parts(query: Value, partial: Array, out: Array) -> None:
    parts, count, size = partial.row(query, inner=2), partial.shape[3], partial.shape[4]
    peak = Var(LOWEST)
    for part in loop(count):
        peak.value = maximum(parts[(part + 1) * size - 2], peak.value)
    for part in loop(count):
        statistics = parts + ((part + 1) * size - 2)
        statistics[0] = exp_of_negative(statistics[0] - peak.value)

    def weighted(span: Span) -> Value:
        total = Var(zeros(span.lanes))
        for first in loop(0, count, CHAIN):
            chain = Var(zeros(span.lanes))
            for part in loop(first, minimum(first + CHAIN, count)):
                row = parts + part * size
                chain.value = fma(row[span], row[size - 2], chain.value)
            total.value += chain.value
        return total.value

    factor = normalizer(weighted(Span(size - 1, 1)))
    for span in spans(out.shape[3], unroll=2):
        out.row(query)[span] = weighted(span) * factor
