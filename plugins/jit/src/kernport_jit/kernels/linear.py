"""`x @ w.T` for every format: the loops, blocking and tails round a `Packing`.

Packed weights are (panels, blocks, bytes). Encoded activations are (tiles, blocks, rows, bytes),
so that a tile reads one stream. Tiles that hang over an edge repeat the last row or panel.
"""

from functools import cache

import numpy as np

import kernport as kp
from kernport_jit.isa import Isa
from kernport_jit.kernel import Kernel
from kernport_jit.kernels.elementwise import dense_rows
from kernport_jit.kernels.formats import FORMATS, BlockFormat
from kernport_jit.kernels.packing import Packing
from kernport_jit.kernels.tiles import Accumulators, Tile, dot_rows
from kernport_jit.kernels.unpacked import Unpacked
from kernport_jit.language import (
    Array,
    Pointer,
    Span,
    Stored,
    Type,
    Value,
    ceil_div,
    f32,
    loop,
    minimum,
    scratch,
    spans,
    target,
    zeros,
)
from kernport_jit.language.types import type_of
from kernport_jit.runtime.batch import Batch

_ROWS_PER_TASK = 128  # Enough to repay unpacking, and few enough to stay in the second cache.
_PREFETCH_BYTES = 1024
_CACHE_LINE = 64
_BYTES_PER_NANOSECOND = 20


@Kernel
def pack_panel(panel: Value, packing: Packing, matrix: Array, columns: Value, out: Array) -> None:
    for lane in loop(0, packing.lanes, target().side):
        packing.pack(_rows_from(matrix, panel * packing.lanes + lane), columns, out.at(panel), lane)


@Kernel
def encode_row(row: Value, packing: Packing, x: Array, last: Value, out: Array) -> None:
    tile, within = divmod(row, out.shape[2])
    records = out.at(tile, 0, within).every(out.strides[1])
    packing.encode(x.row(minimum(row, last)), x.shape[-1], records)


@Kernel
def multiply_streaming(
    task: Value, packing: Packing, tile: Tile, x: Array, w: Array, out: Array
) -> None:
    """For a few rows, where memory is the limit: reads each weight once, from distant panels."""
    panels = [task + stream * ceil_div(w.shape[0], tile.panels) for stream in range(tile.panels)]
    streams = [w.at(minimum(panel, w.shape[0] - 1)) for panel in panels]
    totals = [Accumulators([[zeros(packing.lanes)]] * tile.rows) for _ in panels]
    for block in loop(w.shape[1]):
        records = packing.records(x.data, block, tile.rows)
        for stream, total in zip(streams, totals, strict=True):
            packed = stream + block * packing.block_bytes
            for line in range(0, packing.block_bytes, _CACHE_LINE):
                (packed + (_PREFETCH_BYTES + line)).prefetch()
            total.sums = packing.accumulate(total.sums, [packing.unpack(packed)], records)
    for panel, total in zip(panels, totals, strict=True):
        span = Span.before(out.shape[1], panel * packing.lanes, packing.lanes)
        for row, (result,) in enumerate(total.sums):
            out.at(row)[span] = result


@Kernel
def multiply_tiled(task: Value, packing: Packing, x: Array, w: Array, out: Array) -> None:
    """For many rows: unpacks a few panels into the first cache, then passes the rows over them."""
    tile, lanes = packing.tile, packing.lanes
    tiles_per_task, width = _ROWS_PER_TASK // tile.rows, tile.panels * lanes
    band, strip = divmod(task, ceil_div(w.shape[0], tile.panels))
    first_tile = band * tiles_per_task
    tiles = minimum(x.shape[0] - first_tile, tiles_per_task)
    panels = [w.at(minimum(strip * tile.panels + p, w.shape[0] - 1)) for p in range(tile.panels)]

    unpacked = Unpacked(packing, panels)
    results = scratch(f32, _ROWS_PER_TASK * width)
    for index in loop(0, tiles * tile.rows * width, lanes):
        results[Span(index, lanes)] = 0.0

    for first_block in loop(0, w.shape[1], unpacked.capacity):
        blocks = minimum(w.shape[1] - first_block, unpacked.capacity)
        for block in loop(blocks):
            unpacked.fill(block, first_block + block)
        for index in loop(tiles):
            activations = x.at(first_tile + index, first_block)
            packing.sweep(unpacked, activations, blocks, results + index * (tile.rows * width))

    first_row, first_column = first_tile * tile.rows, strip * width
    for row in loop(minimum(out.shape[0] - first_row, tiles * tile.rows)):
        for span in spans(minimum(out.shape[1] - first_column, width)):
            (out.at(first_row + row) + first_column)[span] = (results + row * width)[span]


@Kernel
def multiply_unpacked(task: Value, x: Array, w: Stored, out: Array) -> None:
    """For a few rows against a plain array, which would take longer to pack than to multiply."""
    first = task * target().side
    rows, span = _rows_from(w, first), Span.before(w.shape[0], first, target().side)
    for row in loop(out.shape[0]):
        out.at(row)[span] = dot_rows(x.row(row), rows, w.shape[1])


def _rows_from(matrix: Array, first: Value) -> list[Pointer]:
    return [matrix.at(minimum(first + row, matrix.shape[0] - 1)) for row in range(target().side)]


@cache
def packing_for(isa: Isa, kind: BlockFormat | Type) -> Packing:
    if isinstance(kind, BlockFormat):
        return isa.quantized_packing(kind)
    return isa.float_packing(kind)


def linear(batch: Batch, x: kp.Array, w: kp.Array | kp.Weights, out: kp.Array) -> None:
    x, out = dense_rows(batch, x), out.reshape(-1, out.shape[-1])
    if isinstance(w, kp.Weights):
        packing = packing_for(batch.isa, FORMATS[w.format])
        packed = w.prepared(packing, lambda: _pack_now(batch, packing, w.data, w.shape[1]))
    elif len(out) <= batch.isa.few_rows:
        w, tasks = dense_rows(batch, w), -(-len(w) // batch.isa.side)
        batch.launch(
            multiply_unpacked, tasks, len(out) * w.nbytes / _BYTES_PER_NANOSECOND, x, w, out
        )
        return
    else:
        packing = packing_for(batch.isa, type_of(w.dtype))
        packed = _pack(batch, packing, dense_rows(batch, w).view(np.uint8), w.shape[1])
    _multiply(batch, packing, x, packed, out)


def _multiply(batch: Batch, packing: Packing, x: kp.Array, w: kp.Array, out: kp.Array) -> None:
    rows, (panels, blocks, _) = len(out), w.shape
    streaming = rows <= batch.isa.few_rows
    tile = Tile(rows, max(1, batch.isa.streams // rows)) if streaming else packing.tile
    tiles, strips = -(-rows // tile.rows), -(-panels // tile.panels)
    encoded = batch.temporary((tiles, blocks, tile.rows, packing.record_bytes), np.uint8)
    batch.launch(encode_row, tiles * tile.rows, x.size * 0.3, packing, x, rows - 1, encoded)
    cost = w.nbytes / _BYTES_PER_NANOSECOND
    cost += out.size * x.shape[-1] / packing.products_per_nanosecond
    if streaming:
        batch.launch(multiply_streaming, strips, cost, packing, tile, encoded, w, out)
    else:
        bands = -(-tiles // (_ROWS_PER_TASK // tile.rows))
        batch.launch(multiply_tiled, bands * strips, cost, packing, encoded, w, out)


def _pack(batch: Batch, packing: Packing, matrix: kp.Array, columns: int) -> kp.Array:
    panels, blocks = -(-len(matrix) // packing.lanes), -(-columns // packing.block)
    packed = batch.temporary((panels, blocks, packing.block_bytes), np.uint8)
    batch.launch(pack_panel, panels, packed.nbytes * 0.2, packing, matrix, columns, packed)
    return packed


def _pack_now(caller: Batch, packing: Packing, matrix: kp.Array, columns: int) -> kp.Array:
    """Pack in a batch of its own, which no recording repeats."""
    batch = Batch(caller.library)
    packed = _pack(batch, packing, matrix, columns)
    batch.replay()
    return packed
