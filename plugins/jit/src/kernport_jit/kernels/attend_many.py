"""Attention for many queries, as in reading a prompt, with one query in each lane.

Scores and results are then transposed, softmax never crosses lanes, and each key is converted once
for a whole run of queries.
"""

import math
from collections.abc import Sequence

from kernport_jit.isa import Isa
from kernport_jit.kernel import Kernel
from kernport_jit.kernels.scores import MAX_WIDTH, Group, cap_scores, mask_scores, normalizer
from kernport_jit.kernels.tiles import Accumulators, add_outer_product
from kernport_jit.language import (
    LOWEST,
    Array,
    Pointer,
    Span,
    Stored,
    Value,
    Var,
    ceil_div,
    exp_of_negative,
    f32,
    loop,
    maximum,
    minimum,
    scratch,
    spans,
    target,
    transpose,
    when,
    zeros,
)

_PITCH = MAX_WIDTH + 16  # Rows a power of two apart would share a few sets of the cache.
_KEYS_PER_TILE = 48
_QUERIES_PER_TASK = 48


def run_length(isa: Isa) -> int:
    tile_width = isa.lanes * isa.attention_tile.panels
    return -(-_QUERIES_PER_TASK // tile_width) * tile_width


@Kernel
def attend_many(
    task: Value,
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
    lanes, side, run = target().lanes, target().side, run_length(target())
    which, order = divmod(task, ceil_div(Group.size(q, k), run))
    group, base = Group(which, q, k, lengths, behind, ahead), order * run
    earliest, latest = group[base], group[base + (run - 1)]

    queries, results = scratch(f32, MAX_WIDTH * run), scratch(f32, MAX_WIDTH * run)
    peaks, totals = scratch(f32, run), scratch(f32, run)
    for index in loop(0, run, side):
        peaks[Span(index, side)], totals[Span(index, side)] = LOWEST, 0.0
        rows = [q.at(*group[base + index + lane].place) for lane in range(side)]
        for span in spans(q.shape[3], lanes=side):
            for offset, column in enumerate(transpose([row[span] * scale for row in rows])):
                (queries + ((span.start + offset) * run + index)).store(column)
    for index in loop(0, ceil_div(v.shape[3], 8) * 8 * run, lanes):
        results[Span(index, lanes)] = 0.0

    widened, scores = scratch(f32, _KEYS_PER_TILE * _PITCH), scratch(f32, _KEYS_PER_TILE * run)
    for first in loop(earliest.start, latest.stop, _KEYS_PER_TILE):
        count = minimum(latest.stop - first, _KEYS_PER_TILE)
        _widen(k, group.entry, group.head, first, count, widened)
        _multiply(scores, widened, (_PITCH, 1), count, queries, q.shape[3], run, add=False)
        cap_scores(scores, count * run, cap)
        with when((first < latest.start) | (first + count > earliest.stop) | int(mask is not None)):
            for index in loop(run):
                mask_scores(scores + index, run, first, count, group[base + index], mask)
        _advance_softmax(scores, count, run, peaks, totals, results, v.shape[3])
        _widen(v, group.entry, group.head, first, count, widened)
        _multiply(results, widened, (1, _PITCH), v.shape[3], scores, count, run, add=True)

    for index in loop(0, run, side):
        factors = normalizer(totals[Span(index, side)])
        rows = [out.at(*group[base + index + lane].place) for lane in range(side)]
        for span in spans(v.shape[3], lanes=side):
            columns = [results[Span((span.start + at) * run + index, side)] for at in range(side)]
            for row, values in zip(rows, transpose([c * factors for c in columns]), strict=True):
                row[span] = values


def _widen(x: Array, entry: Value, group: Value, first: Value, count: Value, out: Pointer) -> None:
    """Convert keys or values to float32, filled out to whole tiles in both directions."""
    rows = target().attention_tile.rows
    for key in loop(ceil_div(count, rows) * rows):
        row = x.at(entry, group, first + minimum(key, count - 1))
        for span in spans(x.shape[3], unroll=4):
            (out + (key * _PITCH + span.start)).store(row[span])


def _multiply(
    out: Pointer,
    a: Pointer,
    a_strides: Sequence[int],
    rows: Value,
    b: Pointer,
    depth: Value,
    run: int,
    add: bool,
) -> None:
    """out (rows, run) = a (rows, depth) @ b (depth, run), or that added to what `out` holds."""
    lanes, tile = target().lanes, target().attention_tile
    for column in loop(0, run, lanes * tile.panels):
        for row in loop(0, rows, tile.rows):
            with Accumulators.over(out + (row * run + column), tile, lanes, run) as totals:
                if not add:
                    totals.sums = [[zeros(lanes)] * tile.panels] * tile.rows
                for step in loop(depth):
                    left = a + (row * a_strides[0] + step * a_strides[1])
                    right = b + (step * run + column)
                    totals.sums = add_outer_product(
                        totals.sums,
                        [left + r * a_strides[0] for r in range(tile.rows)],
                        [right[Span(p * lanes, lanes)] for p in range(tile.panels)],
                    )


def _advance_softmax(
    scores: Pointer,
    count: Value,
    run: int,
    peaks: Pointer,
    totals: Pointer,
    results: Pointer,
    width: Value,
) -> None:
    """Turn a tile of scores into powers, and rescale what earlier tiles left to the new peaks."""
    lanes = math.gcd(run, 2 * target().lanes)
    for index in loop(0, run, lanes):
        here = Span(index, lanes)
        peak = Var(peaks[here])
        for key in loop(count):
            peak.value = maximum((scores + key * run)[here], peak.value)
        decay = exp_of_negative(peaks[here] - peak.value)
        total = Var(totals[here] * decay)
        for key in loop(count):
            row = scores + key * run
            row[here] = powers = exp_of_negative(row[here] - peak.value)
            total.value += powers
        peaks[here], totals[here] = peak.value, total.value
        for column in loop(width):
            (results + column * run)[here] *= decay
