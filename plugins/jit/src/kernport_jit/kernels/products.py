"""The kernels of every matrix product: the loops, blocking and tails round a `Packing`.

Encoded activations are (..., tiles, blocks, rows, bytes), so that a tile reads one stream. Tiles
that hang over an edge repeat the last row or panel. Results go out through a `Formula`.
"""

from kernport_jit.kernel import Kernel
from kernport_jit.kernels.formulas import Formula, ResultRow
from kernport_jit.kernels.indices import read_index
from kernport_jit.kernels.packing import FloatPacking, Packing
from kernport_jit.kernels.tiles import CACHE_LINE, CHAIN, Accumulators, Tile, dot_rows
from kernport_jit.kernels.unpacked import Unpacked
from kernport_jit.language import (
    Array,
    Pointer,
    Span,
    Stored,
    Value,
    ceil_div,
    f32,
    loop,
    minimum,
    require,
    scratch,
    spans,
    target,
    when,
    whole_spans,
    zeros,
)

_MAX_COLUMNS = 64
_MAX_RESULTS = 32768  # Enough rows to repay unpacking, and few enough to stay in the second cache.


def max_strips(packing: Packing) -> int:
    return max(1, _MAX_COLUMNS // (packing.tile.panels * packing.lanes))


def max_rows(packing: Packing) -> int:
    return _MAX_RESULTS // (max_strips(packing) * packing.tile.panels * packing.lanes)


@Kernel
def pack_panel(task: Value, packing: Packing, w: Array, columns: Value, out: Array) -> None:
    entry, panel = divmod(task, out.shape[-2])
    first = w.row(entry, inner=2)

    def row(lane: Value) -> Pointer:
        return first.after(minimum(panel * packing.lanes + lane, w.shape[-2] - 1) * w.strides[-2])

    packing.pack(row, columns, out.row(task))


@Kernel
def encode_row(task: Value, packing: Packing, x: Array, rows: Value, out: Array) -> None:
    entry, row = divmod(task, out.shape[-4] * out.shape[-2])
    tile, within = divmod(row, out.shape[-2])
    records = out.row(entry, inner=4).after(tile * out.strides[-4] + within * out.strides[-2])
    values = x.row(entry * rows + minimum(row, rows - 1))
    packing.encode(values, x.shape[-1], records.every(out.strides[-3]))


@Kernel
def multiply_streaming(
    task: Value,
    packing: Packing,
    tile: Tile,
    x: Array,
    w: Array,
    offsets: Array,
    choices: Array,
    rows: Value,
    formula: Formula,
    *arrays: Array,
) -> None:
    """For a few rows, where memory is the limit: reads each weight once, from distant panels.

    Each tile of rows takes its choice of the rows of `offsets`, which say where the panels are.
    """
    count, width, lanes = offsets.shape[1], arrays[-1].shape[-1], packing.lanes
    strip, index = divmod(task, x.shape[0])
    choice = read_index(choices, index)
    require((choice >= 0) & (choice < offsets.shape[0]))
    panels = [strip + stream * ceil_div(count, tile.panels) for stream in range(tile.panels)]
    streams = [w.data.after(offsets.at(choice)[minimum(each, count - 1)]) for each in panels]
    step_bytes = packing.panel_bytes(256) * packing.block * packing.blocks_read // 256
    results = scratch(f32, tile.rows * tile.panels * lanes)
    for at in range(tile.rows * tile.panels):
        results[Span(at * lanes, lanes)] = 0.0
    steps = x.shape[1] // packing.blocks_read
    # A quantized block is one term of the sum, and its own rounding is far coarser.
    chain = CHAIN // packing.block if isinstance(packing, FloatPacking) else steps
    for first in loop(0, steps, chain):
        totals = [Accumulators([[zeros(lanes)]] * tile.rows) for _ in panels]
        for step in loop(first, minimum(first + chain, steps)):
            for stream, total in zip(streams, totals, strict=True):
                for line in range(0, step_bytes, CACHE_LINE):
                    (stream + (step * step_bytes + target().prefetch_bytes + line)).prefetch()
                for at, (vectors, offset) in enumerate(packing.read(stream, step)):
                    block = step * packing.blocks_read + at
                    records = packing.records(x.at(index), block, tile.rows)
                    total.sums = packing.accumulate(total.sums, [vectors], records)
                    if offset is not None:
                        total.sums = packing.add_offsets(total.sums, [offset], records)
        for at, (value,) in enumerate(row for total in totals for row in total.sums):
            results[Span(at * lanes, lanes)] += value

    for place in loop(tile.rows * tile.panels):
        which, row = divmod(place, tile.rows)
        column = (strip + which * ceil_div(count, tile.panels)) * lanes
        result = ResultRow.at(formula, arrays, index * tile.rows + row, column)
        with when((column < width) & (index * tile.rows + row < rows)):
            for span in spans(minimum(width - column, lanes)):
                result.store(span, (results + place * lanes)[span])


@Kernel
def multiply_tiled(
    task: Value,
    packing: Packing,
    x: Array,
    w: Array,
    offsets: Array,
    rows: Value,
    tiles_per_task: Value,
    strips_per_task: Value,
    formula: Formula,
    *arrays: Array,
) -> None:
    """For many rows: unpacks a patch of the weights into cache, and sweeps rows over it."""
    tile, lanes, columns = packing.tile, packing.lanes, arrays[-1].shape[-1]
    width, all_tiles, all_blocks = tile.panels * lanes, x.shape[-4], x.shape[-3]
    rest, group = divmod(task, ceil_div(ceil_div(columns, width), strips_per_task))
    entry, band = divmod(rest, ceil_div(all_tiles, tiles_per_task))
    first_tile, first_strip = band * tiles_per_task, group * strips_per_task
    tiles = minimum(all_tiles - first_tile, tiles_per_task)
    strips = minimum(ceil_div(columns, width) - first_strip, strips_per_task)
    activations = x.row(entry, inner=4)

    unpacked = Unpacked(packing, max_strips(packing))
    results = scratch(f32, _MAX_RESULTS)
    first_row = first_tile * tile.rows
    for first_block in loop(0, all_blocks, unpacked.capacity):
        blocks = minimum(all_blocks - first_block, unpacked.capacity)
        for index in loop(strips * tile.panels):
            at = offsets.data[minimum(first_strip * tile.panels + index, offsets.shape[0] - 1)]
            strip, panel = divmod(index, tile.panels)
            _unpack(packing, w.data.after(at), first_block, blocks, unpacked.strip(strip), panel)
        for strip in loop(strips):
            column, weights = (first_strip + strip) * width, unpacked.strip(strip)
            corner = ResultRow.at(formula, arrays, entry * rows + first_row, column)
            for index in loop(tiles):
                start = (first_tile + index) * x.strides[-4] + first_block * x.strides[-3]
                totals = results + (strip * tiles + index) * (tile.rows * width)
                with when(first_block == 0):
                    for span in whole_spans(tile.rows * width, tile.panels, lanes):
                        totals[span] = 0.0
                for line in loop(0, blocks * x.strides[-3], CACHE_LINE):
                    (activations + (start + x.strides[-4] + line)).prefetch()
                packing.sweep(weights, activations + start, blocks, totals)
                if unpacked.has_offsets:
                    _sweep_offsets(packing, weights, activations + start, blocks, totals)
                # Stored now, the results wait for memory while the next tile is multiplied.
                with when(first_block + blocks == all_blocks):
                    for row in loop(minimum(rows - first_row - index * tile.rows, tile.rows)):
                        result = corner.below(index * tile.rows + row)
                        for span in spans(minimum(columns - column, width)):
                            result.store(span, (totals + row * width)[span])


def _unpack(
    packing: Packing, panel: Pointer, first: Value, blocks: Value, strip: Unpacked, place: Value
) -> None:
    for block in loop(0, blocks, packing.blocks_read):
        for at, operands in enumerate(packing.read(panel, (first + block) // packing.blocks_read)):
            strip.store(block + at, place, operands)


def _sweep_offsets(
    packing: Packing, weights: Unpacked, x: Pointer, blocks: Value, results: Pointer
) -> None:
    (rows, panels), lanes = packing.tile, packing.lanes
    for panel in loop(panels):
        with Accumulators.over(
            results + panel * lanes, Tile(rows, 1), lanes, panels * lanes
        ) as totals:
            for block in loop(blocks):
                offsets, records = (
                    [weights.offset(block, panel).load(lanes)],
                    packing.records(x, block, rows),
                )
                totals.sums = packing.add_offsets(totals.sums, offsets, records)


@Kernel
def multiply_by_dots(
    task: Value, height: tuple[int], x: Array, w: Stored, formula: Formula, *arrays: Array
) -> None:
    """For a few rows against a plain matrix, which would take longer to unpack than to multiply."""
    side, (at_once,), rows, outputs = target().side, height, x.shape[-2], w.shape[-2]
    entry, strip = divmod(task, ceil_div(outputs, side))

    def row_of(matrix: Array, index: Value, count: Value) -> Pointer:
        return matrix.row(entry, inner=2).after(minimum(index, count - 1) * matrix.strides[-2])

    weights = [row_of(w, strip * side + index, outputs) for index in range(side)]
    for first in loop(0, rows, at_once):
        vectors = [row_of(x, first + index, rows) for index in range(at_once)]
        # Passes after the first find their weights in cache, so each fetches some for the next.
        later = [
            row_of(w, (strip + 1) * side + (first + index) % side, outputs)
            for index in range(at_once)
        ]
        totals, chain = Accumulators([[zeros(side)] * at_once]), CHAIN * target().lanes
        for start in loop(0, w.shape[-1], chain):
            left, right, ahead = (
                [row + start for row in each] for each in (vectors, weights, later)
            )
            width = minimum(w.shape[-1] - start, chain)
            totals.add([dot_rows(left, right, width, ahead if at_once > 1 else ())])
        results = scratch(f32, at_once * side)
        for index, values in enumerate(totals.sums[0]):
            results[Span(index * side, side)] = values
        for row in loop(minimum(rows - first, at_once)):
            result = ResultRow.at(formula, arrays, entry * rows + first + row, strip * side)
            for span in spans(minimum(outputs - strip * side, side), lanes=side):
                result.store(span, (results + row * side)[span])
