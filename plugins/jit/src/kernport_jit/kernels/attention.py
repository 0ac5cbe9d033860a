"""Attention by online softmax, in memory that does not grow with the number of keys."""

import math
from collections.abc import Sequence

import numpy as np

import kernport as kp
from kernport_jit.isa import Isa
from kernport_jit.kernel import Kernel
from kernport_jit.kernels.elementwise import dense_rows
from kernport_jit.kernels.indices import as_words, read_index
from kernport_jit.kernels.tiles import Accumulators, add_outer_product, dot_rows
from kernport_jit.language import (
    LOWEST,
    Array,
    Operand,
    Pointer,
    Span,
    Stored,
    Value,
    Var,
    add_lanes,
    ceil_div,
    exp_of_negative,
    f32,
    fma,
    i64,
    loop,
    maximum,
    minimum,
    reduce,
    require,
    scratch,
    spans,
    target,
    transpose,
    u8,
    when,
    where,
    zeros,
)
from kernport_jit.runtime.batch import Batch

#: The widest head. It bounds the scratch memory, which is on the stack.
MAX_WIDTH = 256

_PITCH = MAX_WIDTH + 16  # Rows a power of two apart would share a few sets of the cache.
_KEYS_PER_TILE = 48
_KEYS_PER_PASS = 256
_QUERIES_PER_TASK = 48


@Kernel
def attend_one(
    task: Value,
    q: Array,
    k: Stored,
    v: Stored,
    causal: Value,
    mask: Array | None,
    scale: Value,
    lengths: Array,
    out: Array,
) -> None:
    """One query, with the lanes along the head's width."""
    lanes, side, width = target().lanes, target().side, v.shape[3]
    rest, token = divmod(task, q.shape[2])
    entry, head = divmod(rest, q.shape[1])
    group = head // (q.shape[1] // k.shape[1])
    visible = _visible(_length(k, lengths, entry), q.shape[2], token, causal)

    scores, result = scratch(f32, _KEYS_PER_PASS + lanes), scratch(f32, MAX_WIDTH)
    for start in loop(0, width, lanes):
        result[Span(start, lanes)] = 0.0
    peak, total = Var(LOWEST), Var(0.0)

    for first in loop(0, visible, _KEYS_PER_PASS):
        count = minimum(visible - first, _KEYS_PER_PASS)
        for key in loop(0, count, side):
            keys = [k.at(entry, group, minimum(first + key + i, visible - 1)) for i in range(side)]
            scores[Span(key, side)] = dot_rows(q.at(entry, head, token), keys, q.shape[3]) * scale
        scores[Span(count, lanes)] = -np.inf
        if mask is not None:
            _apply_mask(scores, 1, count, mask, entry, head, token, first)

        peaks, totals = Var(peak.value.repeat(lanes)), Var(zeros(lanes))
        for key in loop(0, count, lanes):
            peaks.value = maximum(scores[Span(key, lanes)], peaks.value)
        new_peak = reduce(maximum, peaks.value)
        for key in loop(0, count, lanes):
            scores[Span(key, lanes)] = powers = exp_of_negative(scores[Span(key, lanes)] - new_peak)
            totals.value += powers
        decay = exp_of_negative(peak.value - new_peak)
        peak.value, total.value = new_peak, fma(total.value, decay, add_lanes(totals.value))

        for span in spans(width, unroll=4 if lanes <= 16 else 1):
            weighted = Var(result[span] * decay)
            for key in loop(count):
                values = v.at(entry, group, first + key)[span]
                weighted.value = fma(values, scores[key], weighted.value)
            result[span] = weighted.value

    for span in spans(width):
        out.at(entry, head, token)[span] = result[span] * _normalizer(total.value)


@Kernel
def attend_tiled(
    task: Value,
    q: Array,
    k: Stored,
    v: Stored,
    causal: Value,
    mask: Array | None,
    scale: Value,
    lengths: Array,
    out: Array,
) -> None:
    """A run of the queries that share a head of keys, with one query in each lane.

    Scores and results are then transposed, softmax never crosses lanes, and each key is converted
    once for the whole run.
    """
    lanes, side, run = target().lanes, target().side, _run_length(target())
    tokens, group_size = q.shape[2], q.shape[1] // k.shape[1]
    rest, order = divmod(task, ceil_div(tokens * group_size, run))
    entry, group = divmod(rest, k.shape[1])
    first_query, last_query = order * run, tokens * group_size - 1

    def locate(index: Operand) -> tuple[Value, Value, Value]:
        token, head = divmod(minimum(first_query + index, last_query), group_size)
        return entry, group * group_size + head, token

    length, limits = _length(k, lengths, entry), scratch(i64, run)
    queries, results = scratch(f32, MAX_WIDTH * run), scratch(f32, MAX_WIDTH * run)
    peaks, totals = scratch(f32, run), scratch(f32, run)
    for index in loop(run):
        limits[index] = _visible(length, tokens, locate(index)[2], causal)
        peaks[index], totals[index] = LOWEST, 0.0
    for index in loop(0, run, side):
        rows = [q.at(*locate(index + lane)) for lane in range(side)]
        for span in spans(q.shape[3], lanes=side):
            for offset, column in enumerate(transpose([row[span] * scale for row in rows])):
                (queries + ((span.start + offset) * run + index)).store(column)
    for index in loop(0, ceil_div(v.shape[3], 8) * 8 * run, lanes):
        results[Span(index, lanes)] = 0.0

    widened, scores = scratch(f32, _KEYS_PER_TILE * _PITCH), scratch(f32, _KEYS_PER_TILE * run)
    for first in loop(0, limits[run - 1], _KEYS_PER_TILE):
        count = minimum(limits[run - 1] - first, _KEYS_PER_TILE)
        _widen(k, entry, group, first, count, widened)
        _multiply(scores, widened, (_PITCH, 1), count, queries, q.shape[3], run, add=False)
        if mask is not None:
            for index in loop(run):
                _apply_mask(scores + index, run, count, mask, *locate(index), first)
        with when(first + count > limits[0]):
            for index in loop(run):
                for key in loop(maximum(limits[index] - first, 0), count):
                    scores[key * run + index] = -np.inf
        _advance_softmax(scores, count, run, peaks, totals, results, v.shape[3])
        _widen(v, entry, group, first, count, widened)
        _multiply(results, widened, (1, _PITCH), v.shape[3], scores, count, run, add=True)

    for index in loop(0, run, side):
        normalizer = _normalizer(totals[Span(index, side)])
        rows = [out.at(*locate(index + lane)) for lane in range(side)]
        for span in spans(v.shape[3], lanes=side):
            columns = [results[Span((span.start + at) * run + index, side)] for at in range(side)]
            for row, values in zip(rows, transpose([c * normalizer for c in columns]), strict=True):
                row[span] = values


def _run_length(isa: Isa) -> int:
    tile_width = isa.lanes * isa.attention_tile.panels
    return -(-_QUERIES_PER_TASK // tile_width) * tile_width


def _length(k: Array, lengths: Array, entry: Value) -> Value:
    length = read_index(lengths, entry)
    require((length >= 0) & (length <= k.shape[2]))
    return length


def _visible(length: Value, tokens: Value, token: Value, causal: Value) -> Value:
    return maximum(length - causal * (tokens - 1 - token), 0)


def _normalizer(total: Value) -> Value:
    """A total is at least 1, the peak's own power, unless every key was masked."""
    return 1.0 / maximum(1.0, total)


def _apply_mask(scores: Pointer, pitch: int, count: Value, mask: Array, *corner: Value) -> None:
    entries = mask.at(*corner).every(mask.strides[3])
    for key in loop(count):
        score, entry = scores[key * pitch], entries[key]
        boolean = entries.element == u8
        scores[key * pitch] = where(entry != 0, score, -np.inf) if boolean else score + entry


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


def attention(
    batch: Batch,
    q: kp.Array,
    k: kp.Array,
    v: kp.Array,
    causal: bool,
    mask: kp.Array | None,
    scale: float,
    lengths: kp.Array | None,
    out: kp.Array,
) -> None:
    q, k, v = (dense_rows(batch, x) for x in (q, k, v))
    (entries, heads, tokens, _), (_, groups, keys, _) = q.shape, k.shape
    if mask is not None:
        mask = np.broadcast_to(mask, (entries, heads, tokens, keys))
    if lengths is None:
        lengths = np.full(entries, keys, np.int64)
    arguments = q, k, v, int(causal), mask, scale, as_words(lengths), out
    products = (q.size + out.size) * keys
    run = _run_length(batch.isa)
    if (sharing := tokens * heads // groups) < run // 3:
        batch.launch(attend_one, entries * heads * tokens, products / 16, *arguments)
    else:
        batch.launch(attend_tiled, entries * groups * -(-sharing // run), products / 32, *arguments)
