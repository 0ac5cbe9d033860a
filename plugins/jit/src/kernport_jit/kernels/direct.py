"""The product that reads its activations where they lie, and its weights from the second cache.

A row of activations is a list of runs, each contiguous, so that a window of an image is one too.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

import kernport as kp
from kernport_jit.kernel import Kernel
from kernport_jit.kernels.elementwise import copy, dense_rows, has_dense_rows
from kernport_jit.kernels.finish import Finish
from kernport_jit.kernels.formulas import Formula, ResultRow
from kernport_jit.kernels.packing import FloatPacking
from kernport_jit.kernels.sources import Source, steps_in_pass
from kernport_jit.kernels.tiles import (
    CACHE_LINE,
    CHAIN,
    MOST_CHAINS,
    Accumulators,
    Tile,
    add_outer_product,
    even_share,
)
from kernport_jit.kernels.unpacked import Vectors
from kernport_jit.kernels.words import IntegerPacking, WordPacking, encode_words
from kernport_jit.language import (
    Array,
    Pointer,
    Span,
    Stored,
    Value,
    Var,
    as_value,
    ceil_div,
    i64,
    loop,
    loop_while,
    minimum,
    scratch,
    spans,
    when,
    where,
)
from kernport_jit.runtime.batch import Batch

_MAX_ROWS = 512
_LAST_ROWS = 2  # The tile for what is left when the tall ones no longer fit.
_TASKS_PER_THREAD = 4


class _Plan(NamedTuple):
    packing: FloatPacking
    tile: Tile
    source: type[Source]


@Kernel
def multiply_direct(
    task: Value,
    plan: _Plan,
    x: Array,
    runs: Array,
    w: Stored,
    offsets: Array,
    entries: Value,
    band_rows: Value,
    formula: Formula,
    *arrays: Array,
) -> None:
    """A band of rows by a strip of columns. `runs` is (passes, chains, runs, 3): see `_chains`."""
    packing, tile, lanes = plan.packing, plan.tile, plan.packing.lanes
    rows, columns, width = arrays[-1].shape[-2], arrays[-1].shape[-1], tile.panels * lanes

    def place(task: Value) -> tuple[Value, Value, Value]:
        rest, strip = divmod(task, ceil_div(columns, width))
        return *divmod(rest, entries), strip

    band, entry, strip = place(task)
    first, count = entry * rows + band * band_rows, minimum(rows - band * band_rows, band_rows)
    result = ResultRow.at(formula, arrays, first, strip * width)
    source = plan.source(packing, tile.panels, w, entry, strip, offsets)
    starts = _row_starts(x, first, count)
    results = scratch(packing.first_sums(x.data).type.times(1), (_MAX_ROWS + tile.rows) * width)

    for turn in loop(runs.shape[0]):
        steps = Var(0)
        for chain in loop(runs.shape[1]):
            steps.value += runs.at(turn, chain)[1]
        panels = source.panels(runs.at(turn)[2], steps.value)
        row, is_last = Var(0), turn == runs.shape[0] - 1
        _, next_entry, next_strip = place(task + is_last.to(i64))
        coming = plan.source(packing, tile.panels, w, next_entry, next_strip, offsets)
        next_step = runs.at(where(is_last, 0, turn + 1))[2]
        fetcher = _Fetcher(packing, coming.in_memory(), next_step, ceil_div(count, tile.rows))
        for height in dict.fromkeys([tile.rows, min(tile.rows, _LAST_ROWS)]):
            least = height - 1 if height > _LAST_ROWS else 1
            for _ in loop_while(lambda: row.value + least <= count):  # noqa: B023
                lines = [
                    Pointer.at(starts[minimum(row.value + each, count - 1)], x.data.element)
                    for each in range(height)
                ]
                kept = results + where(runs.shape[0] > 1, row.value * width, 0)
                slots = [
                    [Span(r * width + p * lanes, lanes) for p in range(tile.panels)]
                    for r in range(height)
                ]
                for chain in loop(runs.shape[1]):
                    is_first = (turn == 0) & (chain == 0)
                    firsts = [where(is_first, packing.first_sums(each), 0) for each in lines]
                    totals = Accumulators([[each] * tile.panels for each in firsts])
                    for index in loop(runs.shape[2]):
                        _sweep(packing, totals, runs.at(turn, chain, index), lines, panels, fetcher)
                    with when(~is_first, rare=True):
                        totals.add([[kept[slot] for slot in each] for each in slots])
                    for r, p in product(range(height), range(tile.panels)):
                        kept[slots[r][p]] = totals.sums[r][p]
                for index in loop(where(is_last, minimum(count - row.value, height), 0)):
                    line = result.below(row.value + index)
                    for span in spans(minimum(columns - strip * width, width), unroll=tile.panels):
                        line.store(span, (kept + index * width)[span])
                row.value += height
                fetcher.next_tile()


class _Fetcher:
    """Brings the next pass's panels into cache, a share with each block of the first tiles."""

    def __init__(
        self, packing: FloatPacking, panels: Sequence[Pointer], first: Value, tiles: Value
    ) -> None:
        self._panels = [each.after(first * packing.operand.size) for each in panels]
        lines = max(packing.block * packing.operand.size // CACHE_LINE, 1)
        self._share, self._left = Var(ceil_div(as_value(lines), tiles)), Var(lines)
        self._offset = Var(0)

    def advance(self) -> None:
        if self._panels:
            for _ in loop(self._share.value):
                for panel in self._panels:
                    panel.after(self._offset.value).prefetch()
                self._offset.value += CACHE_LINE

    def next_tile(self) -> None:
        self._left.value -= self._share.value
        self._share.value = minimum(self._share.value, self._left.value)


def _row_starts(x: Array, first: Value, count: Value) -> Pointer:
    """The rows may run over several axes, and finding one takes divisions."""
    starts, done = scratch(i64, _MAX_ROWS), Var(0)
    for _ in loop_while(lambda: done.value < count):
        start = x.row(first + done.value).location
        evenly = minimum(x.shape[-2] - (first + done.value) % x.shape[-2], count - done.value)
        for index in loop(evenly):
            starts[done.value + index] = start + index * x.strides[-2]
        done.value += evenly
    return starts


def _sweep(
    packing: FloatPacking,
    totals: Accumulators,
    run: Pointer,
    lines: Sequence[Pointer],
    panels: Sequence[Pointer],
    fetcher: _Fetcher,
) -> None:
    length, block, step = run[1], packing.block, packing.operand.size
    lines = [each.after(run[0]) for each in lines]
    panels = [each.after(run[2] * step) for each in panels]

    def weights(at: Value) -> list[Vectors]:
        places = [(index * step, packing.operand) for index in range(block)]
        return [Vectors(each.after(at * step), places) for each in panels]

    for at in loop(0, length - (block - 1), block):
        fetcher.advance()
        totals.sums = packing.accumulate(totals.sums, weights(at), [each + at for each in lines])
    if not isinstance(packing, WordPacking):
        for at in loop(length - length % block, length):
            vectors = [panel[0] for panel in weights(at)]
            totals.sums = add_outer_product(totals.sums, [each + at for each in lines], vectors)


def multiply(
    batch: Batch,
    packing: FloatPacking,
    source: type[Source],
    x: kp.Array,
    w: kp.Array,
    offsets: kp.Array,
    finish: Finish,
    taps: Sequence[int] | None = None,
) -> None:
    """The stack of w is the result's, and that of x broadcasts to it.

    Given `taps`, x is float32 and has the result's rows along any axes. Each of them is then the
    runs that start so many bytes away.
    """
    *stack, rows, columns = finish.out.shape
    if taps is None:
        x, taps = _encoded(batch, packing, x), [0]
        x = np.broadcast_to(x, (*stack, *x.shape[-2:]))
    panels = -(-columns // packing.lanes)
    tile = min((packing.tile, *batch.isa.direct_tiles), key=lambda t: _time(t, rows, panels))
    deepest = steps_in_pass(packing, tile.panels)
    chains = _chains(taps, x.shape[-1], x.itemsize, min(CHAIN, deepest))
    inputs = len(taps) * x.shape[-1]
    products = (rows + 8) * finish.out.size / rows * (inputs + 8) * packing.depth
    cost = products / packing.products_per_nanosecond

    strips = math.prod(stack) * -(-panels // tile.panels)
    bands = -(-min(_TASKS_PER_THREAD * kp.get_threads(), int(cost) // 4000 + 1) // strips)
    if 2 * rows * (inputs + columns) >= inputs * columns:
        bands += -bands % kp.get_threads()  # Each thread then keeps its rows from layer to layer.
    most = min(max(-(-rows // bands), 4 * tile.rows), _MAX_ROWS - _MAX_ROWS % tile.rows)
    band = even_share(rows, most, tile.rows if most > 8 * tile.rows else _LAST_ROWS)
    at_once = len(chains) if isinstance(packing, IntegerPacking) else MOST_CHAINS
    count, plan = -(-len(chains) // at_once), _Plan(packing, tile, source)
    for index, part in enumerate(finish.view(lambda each: each).parts(batch, count)):
        runs = _grouped(chains[index * at_once :][:at_once], deepest // chains[0, :, 1].sum())
        arguments = plan, x, runs, w, offsets, math.prod(stack), band
        part.launch(batch, multiply_direct, strips * -(-rows // band), cost / count, *arguments)


def _encoded(batch: Batch, packing: FloatPacking, x: kp.Array) -> kp.Array:
    if isinstance(packing, WordPacking):
        count = packing.panel_bytes(x.shape[-1]) // packing.operand.size
        words = batch.temporary((*x.shape[:-1], count + 16), repr(packing.element))[..., 16:]
        rows = x.size // x.shape[-1]
        batch.launch(encode_words, rows, x.size * 0.05, packing, dense_rows(batch, x), words)
        return words
    if x.dtype != np.float32 or not has_dense_rows(x):
        copy(batch, x, x := batch.temporary(x.shape, np.float32))
    return x


def _time(tile: Tile, rows: int, panels: int) -> float:
    """Multiply-adds, counting those that hang over an edge, and a little for each load."""
    tall, left = divmod(rows + 1, tile.rows)
    short = -(-max(left - 1, 0) // _LAST_ROWS)

    def one(height: int) -> float:
        return max(height * tile.panels, 8) + (height + tile.panels) / 4

    return -(-panels // tile.panels) * (tall * one(tile.rows) + short * one(_LAST_ROWS))


def _chains(taps: Sequence[int], length: int, size: int, most: int) -> kp.Array:
    """For each chain, its runs: the bytes from the start of the row, the length, the first step.

    A plain row's chains end where those of the streaming product do, which so has the same bits.
    """
    runs = [
        (tap + start * size, min(most, length - start), index * length + start)
        for index, tap in enumerate(taps)
        for start in range(0, length, most)
    ]
    return _grouped(np.array(runs, np.int64), max(most // length, 1))


def _grouped(table: kp.Array, most: int) -> kp.Array:
    """In equal groups along a new first axis. Runs of no length fill the last."""
    together = even_share(len(table), most)
    filling = np.zeros((-len(table) % together, *table.shape[1:]), np.int64)
    return np.concatenate([table, filling]).reshape(-1, together, *table.shape[1:])
