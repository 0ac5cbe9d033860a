"""The floating-point product that reads both operands where they lie, and copies neither.

A row of activations is a list of runs, each contiguous, so that a window of an image is one too.
The weights are packed panels, or the columns of a row-major matrix.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple, cast

import numpy as np

import kernport as kp
from kernport_jit.kernel import Kernel
from kernport_jit.kernels.elementwise import copy, has_dense_rows
from kernport_jit.kernels.finish import Finish
from kernport_jit.kernels.formulas import Formula, ResultRow
from kernport_jit.kernels.packing import FloatPacking
from kernport_jit.kernels.prepared import packing_for
from kernport_jit.kernels.tiles import Accumulators, Tile, add_outer_product, even_share
from kernport_jit.kernels.unpacked import Vectors
from kernport_jit.language import (
    Array,
    Operand,
    Pointer,
    Span,
    Stored,
    Value,
    Var,
    ceil_div,
    f32,
    i64,
    loop,
    loop_while,
    minimum,
    scratch,
    spans,
    when,
    where,
    zeros,
)
from kernport_jit.language.types import type_of
from kernport_jit.runtime.batch import Batch

_MAX_ROWS = 256
_LAST_ROWS = 2  # The tile for what is left when the tall ones no longer fit.
_PASS_BYTES = 256 << 10  # Every tile of a band reads these weights, from the second cache.
_IN_PLACE_BYTES = 256 << 10  # In a larger matrix, the rows of a strip would evict one another.
_TASKS_PER_THREAD = 8
_CACHE_LINE = 64


class _Plan(NamedTuple):
    packing: FloatPacking
    tile: Tile
    packed: bool


@Kernel
def multiply_direct(
    task: Value,
    plan: _Plan,
    x: Array,
    runs: Array,
    w: Stored,
    offsets: Array,
    band_rows: Value,
    formula: Formula,
    *arrays: Array,
) -> None:
    """A band of rows by a strip of columns. `runs` is (passes, runs, 3), as `_runs` makes it."""
    packing, tile, lanes = plan.packing, plan.tile, plan.packing.lanes
    rows, columns, width = arrays[-1].shape[-2], arrays[-1].shape[-1], tile.panels * lanes
    rest, strip = divmod(task, ceil_div(columns, width))
    entry, band = divmod(rest, ceil_div(rows, band_rows))
    first, count = entry * rows + band * band_rows, minimum(rows - band * band_rows, band_rows)
    result = ResultRow.at(formula, arrays, first, strip * width)

    starts = scratch(i64, _MAX_ROWS)
    for index in loop(count):
        starts[index] = x.row(first + index).location
    matrix = w.row(entry, inner=2).view(packing.element)
    step: Operand = lanes * packing.element.size if plan.packed else w.strides[-2]

    def panel(index: Operand) -> Pointer:
        return matrix.after(offsets.data[minimum(index, offsets.shape[0] - 1)])

    panels = [panel(strip * tile.panels + index) for index in range(tile.panels)]
    # A matrix's last panel overlaps the one before it, even if that is in another strip.
    pitch, places = width + lanes, [index * lanes for index in range(tile.panels)]
    if not plan.packed:
        places = [minimum(each, columns - lanes - strip * width) for each in places]  # type: ignore[misc]
    results = scratch(f32, (_MAX_ROWS + tile.rows) * pitch) + lanes

    for turn in loop(runs.shape[0]):
        row, fetched, is_last = Var(0), Var(0), turn == runs.shape[0] - 1
        next_input = runs.at(where(is_last, 0, turn + 1))[2] - runs.at(turn)[2]
        for height in dict.fromkeys([tile.rows, min(tile.rows, _LAST_ROWS)]):
            least = max(height - 1, 1) if height > _LAST_ROWS else 1
            for _ in loop_while(lambda: row.value + least <= count):  # noqa: B023
                sources = [
                    Pointer.at(starts[minimum(row.value + each, count - 1)], f32)
                    for each in range(height)
                ]
                kept = results + where(runs.shape[0] > 1, row.value * pitch, 0)
                slots = [[Span(r * pitch + at, lanes) for at in places] for r in range(height)]
                totals = Accumulators([[zeros(lanes)] * tile.panels] * height)
                with when(turn > 0):
                    totals.sums = [[kept[slot] for slot in each] for each in slots]
                # Each tile fetches one panel of the pass that comes next.
                coming = panel((strip + is_last.to(i64)) * tile.panels + fetched.value)
                ahead = coming.after(next_input * step) if plan.packed else None
                for index in loop(runs.shape[1]):
                    _sweep(packing, totals, runs.at(turn, index), sources, panels, step, ahead)
                for r, p in product(range(height), range(tile.panels)):
                    kept[slots[r][p]] = totals.sums[r][p]
                for index in loop(where(is_last, minimum(count - row.value, height), 0)):
                    line = result.below(row.value + index)
                    for span in spans(minimum(columns - strip * width, width), unroll=tile.panels):
                        line.store(span, (kept + index * pitch)[span])
                row.value += height
                fetched.value = minimum(fetched.value + 1, tile.panels - 1)


def _sweep(
    packing: FloatPacking,
    totals: Accumulators,
    run: Pointer,
    sources: Sequence[Pointer],
    panels: Sequence[Pointer],
    step: Operand,
    ahead: Pointer | None,
) -> None:
    rows, length = [each.after(run[0]) for each in sources], run[1]
    panels, block = [each.after(run[2] * step) for each in panels], packing.block
    places = [(index * step, packing.element.times(packing.lanes)) for index in range(block)]
    for at in loop(0, length - (block - 1), block):
        if ahead is not None:
            for line in range(0, block * cast(int, step), _CACHE_LINE):
                ahead.after((run[2] + at) * step + line).prefetch()
        weights = [Vectors(each.after(at * step), places) for each in panels]
        totals.sums = packing.accumulate(totals.sums, weights, [each + at for each in rows])
    for at in loop(length - length % block, length):
        vectors = [each.after(at * step).load(packing.lanes) for each in panels]
        totals.sums = add_outer_product(totals.sums, [each + at for each in rows], vectors)


def by_panels(
    batch: Batch,
    packing: FloatPacking,
    x: kp.Array,
    w: kp.Array,
    offsets: kp.Array,
    finish: Finish,
    taps: Sequence[int] = (0,),
) -> None:
    """x has a row for each of the result's, which goes on at each of `taps`, so many bytes away.

    With several taps, x must be float32 with dense rows. The stack of w is the result's.
    """
    _launch(batch, packing, True, x, taps, w, offsets, finish)


def suits(batch: Batch, matrix: kp.Array) -> bool:
    """Whether (..., inputs, outputs), with dense rows, is best read as it is."""
    *_, inputs, outputs = matrix.shape
    narrowest = packing_for(batch.isa, f32).lanes
    return bool(outputs >= narrowest and inputs * abs(matrix.strides[-2]) <= _IN_PLACE_BYTES)


def by_matrix(batch: Batch, x: kp.Array, matrix: kp.Array, finish: Finish) -> None:
    packing = cast(FloatPacking, packing_for(batch.isa, type_of(matrix.dtype)))
    columns = matrix.shape[-1]
    firsts = np.minimum(np.arange(0, columns, packing.lanes), columns - packing.lanes)
    _launch(batch, packing, False, x, (0,), matrix, firsts * matrix.itemsize, finish)


def _launch(
    batch: Batch,
    packing: FloatPacking,
    packed: bool,
    x: kp.Array,
    taps: Sequence[int],
    w: kp.Array,
    offsets: kp.Array,
    finish: Finish,
) -> None:
    if x.dtype != np.float32 or not has_dense_rows(x):
        copy(batch, x, x := batch.temporary(x.shape, np.float32))
    rows, columns = finish.out.shape[-2:]
    tile = min((packing.tile, *batch.isa.direct_tiles), key=lambda t: _time(t, rows, len(offsets)))
    deepest = _PASS_BYTES // (tile.panels * packing.lanes * packing.element.size)
    runs = _runs(taps, x.shape[-1], deepest)
    strips = finish.out.size // (rows * columns) * -(-len(offsets) // tile.panels)
    bands = -(-_TASKS_PER_THREAD * kp.get_threads() // strips) if kp.get_threads() > 1 else 1
    most = min(max(-(-rows // bands), 4 * tile.rows), _MAX_ROWS - _MAX_ROWS % tile.rows)
    band = even_share(rows, most, tile.rows)
    cost = (rows + 8) * finish.out.size / rows * (len(taps) * x.shape[-1] + 8)
    arguments = _Plan(packing, tile, packed), x, runs, w, offsets, band
    tasks, cost = strips * -(-rows // band), cost / packing.products_per_nanosecond
    finish.view(lambda each: each).launch(batch, multiply_direct, tasks, cost, *arguments)


def _time(tile: Tile, rows: int, panels: int) -> float:
    """Multiply-adds, counting those that hang over an edge, and a little for each load."""
    tall, left = divmod(rows + 1, tile.rows)
    short = -(-max(left - 1, 0) // _LAST_ROWS)

    def one(height: int) -> float:
        return max(height * tile.panels, 8) + (height + tile.panels) / 4

    return -(-panels // tile.panels) * (tall * one(tile.rows) + short * one(_LAST_ROWS))


def _runs(taps: Sequence[int], length: int, deepest: int) -> kp.Array:
    """For each pass, its runs: the bytes from the start of the row, the length, the first input."""
    piece = min(even_share(length, deepest, 8), length)
    runs = [
        (tap + start * f32.size, min(piece, length - start), index * length + start)
        for index, tap in enumerate(taps)
        for start in range(0, length, piece)
    ]
    together = even_share(len(runs), max(deepest // piece, 1))
    return np.array(runs + [(0, 0, 0)] * (-len(runs) % together), np.int64).reshape(-1, together, 3)
