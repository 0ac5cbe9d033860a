"""Attention for many queries, as in reading a prompt, with one query in each lane.

Scores and results are then transposed, softmax never crosses lanes, and each key is converted once
for a whole run of queries.
"""

from collections.abc import Sequence

import numpy as np

from kernport_jit.isa import Isa
from kernport_jit.kernel import Kernel
from kernport_jit.kernels.scores import (
    MAX_WIDTH,
    Group,
    Query,
    all_finite,
    cap_scores,
    masked,
    normalizer,
)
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
    fma,
    i32,
    i64,
    loop,
    maximum,
    minimum,
    scratch,
    spans,
    target,
    transpose,
    when,
    where,
    whole_spans,
    zeros,
)

_PITCH = MAX_WIDTH + 16  # Rows a power of two apart would share a few sets of the cache.
_KEYS_PER_TILE = 48
_KEYS_PER_SECTION = 256 * _KEYS_PER_TILE  # Summed apart, or late tiles would be lost in the total.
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
    used = ceil_div(minimum(Group.size(q, k) - base, run), lanes) * lanes

    queries, sight = scratch(f32, MAX_WIDTH * run), _Sight(run, used, mask)
    for index in loop(0, used, side):
        rows = []
        for lane in range(side):
            sight.add(index + lane, query := group[base + index + lane])
            rows.append(q.at(*query.place))
        for span in spans(q.shape[3], lanes=side):
            for offset, column in enumerate(transpose([row[span] * scale for row in rows])):
                (queries + ((span.start + offset) * run + index)).store(column)

    softmax, earlier = (_OnlineSoftmax(run, used, v.shape[3]) for _ in range(2))
    softmax.clear()
    with when(is_long := latest.stop - earliest.start > _KEYS_PER_SECTION):
        earlier.clear()
    results = softmax.results
    widened, scores = scratch(f32, _KEYS_PER_TILE * _PITCH), scratch(f32, _KEYS_PER_TILE * run)
    for first in loop(earliest.start, latest.stop, _KEYS_PER_TILE):
        with when((first > earliest.start) & ((first - earliest.start) % _KEYS_PER_SECTION == 0)):
            earlier.absorb(softmax)
            softmax.clear()
        count = minimum(latest.stop - first, _KEYS_PER_TILE)
        _widen(k, group.entry, group.head, first, count, widened)
        _multiply(scores, widened, (_PITCH, 1), count, queries, q.shape[3], used, add=False)
        cap_scores(scores, count * run, cap)
        sight.apply_mask(scores, first, count)
        with when(at_edge := (first < latest.start) | (first + count > earliest.stop)):
            sight.hide_unseen(scores, first, count)
        softmax.advance(scores, count)
        _widen(v, group.entry, group.head, first, count, widened)
        # A weight of zero does not hide NaN or an infinity, so such values leave the product.
        with when(at_edge | (mask is not None)):
            for key in loop(count):
                with when(~all_finite(value := widened + key * _PITCH, v.shape[3]), rare=True):
                    for at in loop(used):
                        with when(group[base + at].sees(first + key, mask)):
                            softmax.add(at, scores[key * run + at], value)
                    for span in spans(v.shape[3]):
                        value[span] = 0.0
        _multiply(results, widened, (1, _PITCH), v.shape[3], scores, count, used, add=True)
    with when(is_long):
        softmax.absorb(earlier)

    for index in loop(0, used, side):
        factors = normalizer(softmax.totals[Span(index, side)])
        rows = [out.at(*group[base + index + lane].place) for lane in range(side)]
        for span in spans(v.shape[3], lanes=side):
            columns = [results[Span((span.start + at) * run + index, side)] for at in range(side)]
            for row, values in zip(rows, transpose([c * factors for c in columns]), strict=True):
                row[span] = values


class _Sight:
    """Which keys each query of a run sees. Scores are (keys, run), with `used` lanes in use."""

    def __init__(self, run: int, used: Value, mask: Array | None) -> None:
        self._run, self._used, self._mask = run, used, mask
        self._starts, self._stops, self._mask_rows = (scratch(i64, run) for _ in range(3))

    def add(self, lane: Value, query: Query) -> None:
        self._starts[lane], self._stops[lane] = query.start, query.stop
        if self._mask is not None:
            self._mask_rows[lane] = self._mask.at(*query.place).location

    def hide_unseen(self, scores: Pointer, first: Value, count: Value) -> None:
        for index in loop(0, self._used, target().lanes):
            here = Span(index, target().lanes)
            start, stop = (
                minimum(maximum(each[here] - first, 0), count).to(i32)
                for each in (self._starts, self._stops)
            )
            for key in loop(count):
                row, seen = scores + key * self._run, (start <= key.to(i32)) & (stop > key.to(i32))
                row[here] = where(seen, row[here], -np.inf)

    def apply_mask(self, scores: Pointer, first: Value, count: Value) -> None:
        if (mask := self._mask) is None:
            return
        side, stride = target().side, mask.strides[3]

        def entries(lane: Value) -> Pointer:
            return Pointer.at(self._mask_rows[lane] + first * stride, mask.data.element)

        in_squares = where(stride == mask.data.element.size, count - count % side, 0)
        for index in loop(0, self._used, side):
            for key in loop(0, in_squares, side):
                rows = [entries(index + lane)[Span(key, side)] for lane in range(side)]
                for offset, column in enumerate(transpose(rows)):
                    place = Span((key + offset) * self._run + index, side)
                    scores[place] = masked(scores[place], column)
        for lane in loop(self._used):
            for key in loop(in_squares, count):
                at = key * self._run + lane
                scores[at] = masked(scores[at], entries(lane).every(stride)[key])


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
    columns: Value,
    add: bool,
) -> None:
    """out (rows, columns) = a (rows, depth) @ b (depth, columns), or that added to `out`."""
    lanes, run = target().lanes, run_length(target())
    for span in whole_spans(columns, target().attention_tile.panels):
        tile = target().attention_tile._replace(panels=span.lanes // lanes)
        for row in loop(0, rows, tile.rows):
            totals = Accumulators([[zeros(lanes)] * tile.panels] * tile.rows)
            for step in loop(depth):
                left = a + (row * a_strides[0] + step * a_strides[1])
                right = b + (step * run + span.start)
                totals.sums = add_outer_product(
                    totals.sums,
                    [left + r * a_strides[0] for r in range(tile.rows)],
                    [right[Span(p * lanes, lanes)] for p in range(tile.panels)],
                )
            corner = out + (row * run + span.start)
            for r, sums in enumerate(totals.sums):
                for p, value in enumerate(sums):
                    place = Span(r * run + p * lanes, lanes)
                    corner[place] = corner[place] + value if add else value


class _OnlineSoftmax:
    """Each query's peak score so far, and its sums of powers and of values, relative to that."""

    def __init__(self, run: int, used: Value, width: Value) -> None:
        self._run, self._used, self._width = run, used, width
        self.peaks, self.totals = scratch(f32, run), scratch(f32, run)
        self.results = scratch(f32, MAX_WIDTH * run)

    def clear(self) -> None:
        for here in whole_spans(self._used):
            self.peaks[here], self.totals[here] = LOWEST, 0.0
        for here in whole_spans(ceil_div(self._width, 8) * 8 * self._run):
            self.results[here] = 0.0

    def advance(self, scores: Pointer, count: Value) -> None:
        """Turn a tile of scores into powers, and rescale the sums to the new peaks."""
        for here in whole_spans(self._used, 2):
            peak, total = Var(self.peaks[here]), Var(zeros(here.lanes))
            for key in loop(count):
                peak.value = maximum((scores + key * self._run)[here], peak.value)
            decay = exp_of_negative(self.peaks[here] - peak.value)
            for key in loop(count):
                row = scores + key * self._run
                row[here] = powers = exp_of_negative(row[here] - peak.value)
                total.value += powers
            self.peaks[here] = peak.value
            self.totals[here] = fma(self.totals[here], decay, total.value)
            for column in loop(self._width):
                (self.results + column * self._run)[here] *= decay

    def add(self, query: Value, power: Value, value: Pointer) -> None:
        for column in loop(self._width):
            self.results[column * self._run + query] += power * value[column]

    def absorb(self, other: "_OnlineSoftmax") -> None:
        """Take in the sums over other keys."""
        for here in whole_spans(self._used):
            peak = maximum(self.peaks[here], other.peaks[here])
            own, theirs = (exp_of_negative(each.peaks[here] - peak) for each in (self, other))
            self.peaks[here] = peak
            self.totals[here] = self.totals[here] * own + other.totals[here] * theirs
            for column in loop(self._width):
                result, more = (each.results + column * self._run for each in (self, other))
                result[here] = result[here] * own + more[here] * theirs
