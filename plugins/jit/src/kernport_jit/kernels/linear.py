"""Plans `x @ w.T`: which kernel, in which pieces, for weights in any form."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

import kernport as kp
from kernport_jit.kernels import direct, products
from kernport_jit.kernels.elementwise import contiguous, dense_rows, has_dense_rows
from kernport_jit.kernels.experts import into_tiles
from kernport_jit.kernels.finish import Finish
from kernport_jit.kernels.formats import FORMATS
from kernport_jit.kernels.indices import as_words
from kernport_jit.kernels.movement import gather_rows
from kernport_jit.kernels.packing import FloatPacking, Packing
from kernport_jit.kernels.prepared import packing_of, panels
from kernport_jit.kernels.reductions import reduce
from kernport_jit.kernels.sources import AlongInputs, AlongOutputs, Packed
from kernport_jit.kernels.tiles import CHAIN, MOST_CHAINS, Tile, even_share
from kernport_jit.kernels.words import WordPacking
from kernport_jit.language import f32
from kernport_jit.language.types import type_of
from kernport_jit.runtime.batch import Batch

_BYTES_PER_NANOSECOND = 20
_ROWS_BY_DOTS = 16
_ENCODED_BYTES = 4 << 20  # Activations are encoded a slab at a time, however many there are.
_TASKS_PER_THREAD = 8
_STREAMED_TILES = 4
_STREAMED_SUMS = 8  # Enough to hide a multiplication's latency.
_FIRST = as_words(np.zeros(_STREAMED_TILES, np.int32))


def linear(batch: Batch, x: kp.Array, w: kp.Array | kp.Weights, finish: Finish) -> None:
    x, finish = (x, finish) if x.ndim > 1 else (x[None], finish.view(lambda each: each[None]))
    if isinstance(w, kp.Weights):
        _by_weights(batch, x, [w], finish)
    else:
        multiply(batch, x, w, finish)


def shared_linear(batch: Batch, x: kp.Array, weights: Sequence[kp.Weights], out: kp.Array) -> None:
    """Neighbours of one format that fill whole panels are multiplied as one matrix."""
    x, out, start = np.atleast_2d(x), np.atleast_2d(out), 0

    def kinship(index: int) -> object:
        whole = weights[index].shape[0] % packing_of(batch, weights[index]).lanes == 0
        return weights[index].format if whole else index

    for _, indices in groupby(range(len(weights)), kinship):
        run = [weights[index] for index in indices]
        stop = start + sum(w.shape[0] for w in run)
        _by_weights(batch, x, run, Finish(out[..., start:stop]))
        start = stop


def expert_linear(
    batch: Batch, x: kp.Array, choices: kp.Array, experts: Sequence[kp.Weights], out: kp.Array
) -> None:
    """Tasks go strip by strip, so that rows which share an expert find its panels in cache."""
    w, offsets = panels(batch, packing := packing_of(batch, experts[0]), experts)
    offsets, height = offsets.reshape(len(experts), -1), batch.isa.few_rows
    if height == 1 or choices.size < height * len(experts):
        x, out = np.atleast_2d(x), np.atleast_2d(out)
        _stream(batch, packing, 1, x, w, offsets, as_words(choices), Finish(out))
        return
    rows, chosen, places = into_tiles(batch, choices, len(experts), height)
    inputs = batch.temporary((rows.size, x.shape[-1]), x.dtype)
    results = batch.temporary((rows.size, out.shape[-1]), out.dtype)
    gather_rows(batch, _as_matrix(batch, x), rows.reshape(-1), inputs)
    _stream(batch, packing, height, inputs, w, offsets, as_words(chosen), Finish(results))
    gather_rows(batch, results, places, out.reshape(len(places), -1))


def multiply(batch: Batch, x: kp.Array, w: kp.Array, finish: Finish) -> None:
    """For plain arrays (..., rows, inputs) and (..., outputs, inputs), with any strides."""
    if w.ndim == 2 and x.ndim > 2 and x.flags.c_contiguous and _merges(finish):
        x, finish = x.reshape(-1, x.shape[-1]), finish.view(lambda each: each.reshape(-1, len(w)))
    if w.shape[-2] == 1 < x.shape[-2]:
        x, w, finish = w, x, finish.view(lambda each: each.mT)
    stack, (rows, inputs) = finish.out.shape[:-2], x.shape[-2:]
    along_outputs = not has_dense_rows(w) and w.strides[-2] == w.itemsize
    w = w if along_outputs else dense_rows(batch, w)
    floats, words = x.dtype.kind != "i", _word_packing(batch, x, type_of(w.dtype))
    if floats and along_outputs and rows == 1 and not stack:
        sums = batch.temporary((1, len(w)), np.float32)
        reduce(batch, "sum", w.T, 0, x[0], sums)
        finish.apply(batch, sums)
        return
    w = np.broadcast_to(w, stack + w.shape[-2:])
    if floats and rows <= _ROWS_BY_DOTS and not along_outputs:
        x = np.broadcast_to(dense_rows(batch, x), (*stack, rows, inputs))
        tasks, cost = math.prod(stack) * -(-w.shape[-2] // batch.isa.side), w.size * (6 + rows) / 40
        for taken, part in _parts(batch, inputs, CHAIN * MOST_CHAINS, finish):
            arguments = (min(rows, 2),), x[..., taken], w[..., taken]
            share = arguments[1].shape[-1] / inputs
            part.launch(batch, products.multiply_by_dots, tasks, cost * share, *arguments)
    else:
        source = AlongOutputs if along_outputs else AlongInputs
        offsets = np.arange(inputs if along_outputs else 1) * w.strides[-1]
        direct.multiply(batch, words or batch.isa.float_packing(f32), source, x, w, offsets, finish)


def _parts(batch: Batch, inputs: int, most: int, finish: Finish) -> Iterator[tuple[slice, Finish]]:
    """The inner axis in parts of at most so many inputs, each with where its product goes."""
    for index, part in enumerate(finish.parts(batch, -(-inputs // most))):
        yield slice(index * most, (index + 1) * most), part


def _tile(
    batch: Batch,
    packing: Packing,
    x: kp.Array,
    w: kp.Array,
    offsets: kp.Array,
    finish: Finish,
) -> None:
    height, stack = packing.tile.rows, finish.out.shape[:-2]
    row_bytes = x.size // x.shape[-2] // packing.block * packing.record_bytes + 1
    slab = max(_ENCODED_BYTES // row_bytes, products.max_rows(packing))
    slab = even_share(x.shape[-2], slab, height)
    for start in range(0, x.shape[-2], slab):
        with batch.scope():
            part = finish.view(lambda each: each[..., start : start + slab, :])  # noqa: B023
            rows, columns = part.out.shape[-2:]
            encoded = _encode(batch, packing, height, x[..., start : start + slab, :], rows)
            tiles, strips = encoded.shape[-4], -(-columns // (packing.tile.panels * packing.lanes))
            tasks, shares = _share_out(packing, math.prod(stack), tiles, strips)
            cost = (
                (rows + 16) * part.out.size / rows * x.shape[-1] / packing.products_per_nanosecond
            )
            arguments = packing, encoded, w, offsets, rows, *shares
            part.launch(batch, products.multiply_tiled, tasks, cost, *arguments)


def _share_out(packing: Packing, entries: int, tiles: int, strips: int) -> tuple[int, list[int]]:
    """The tasks, and the tiles and strips of each: the largest patches that keep all threads busy.

    Every result is summed in the same order, however they are cut.
    """
    band = even_share(tiles, products.max_rows(packing) // packing.tile.rows)
    width, wanted = (
        even_share(strips, products.max_strips(packing)),
        _TASKS_PER_THREAD * kp.get_threads(),
    )
    while (tasks := entries * -(-tiles // band) * -(-strips // width)) < wanted:
        if width > 1:
            width //= 2
        elif band * packing.tile.rows > 64:
            band = -(-band // 2)
        else:
            break
    return tasks, [band, width]


def _by_weights(batch: Batch, x: kp.Array, weights: Sequence[kp.Weights], finish: Finish) -> None:
    rows, width = x.size // x.shape[-1], finish.out.shape[-1]
    packing = _word_packing(batch, x, FORMATS[weights[0].format]) or packing_of(batch, weights[0])
    w, offsets = panels(batch, packing, weights)
    most = batch.isa.few_rows * (1 if isinstance(packing, FloatPacking) else _STREAMED_TILES)
    if rows <= most and not isinstance(packing, WordPacking):
        height = even_share(rows, batch.isa.few_rows)
        _stream(batch, packing, height, x, w, offsets[None], _FIRST, finish)
        return
    if x.ndim > 2 and _merges(finish):
        x, finish = _as_matrix(batch, x), finish.view(lambda each: each.reshape(rows, width))
    if isinstance(packing, FloatPacking):
        w = np.broadcast_to(w, x.shape[:-2] + w.shape)
        direct.multiply(batch, packing, Packed, x, w, offsets, finish)
    else:
        _tile(batch, packing, x, w, offsets, finish)


def _word_packing(batch: Batch, x: kp.Array, weights: object) -> WordPacking | None:
    element = type_of(x.dtype)
    return batch.isa.word_packing(element) if element == weights else None


def _as_matrix(batch: Batch, x: kp.Array) -> kp.Array:
    if sum(size > 1 for size in x.shape[:-1]) > 1:
        x = contiguous(batch, x)
    return x.reshape(-1, x.shape[-1])


def _merges(finish: Finish) -> bool:
    """Whether the stack and the rows can become one axis."""
    return all(
        each.ndim < 2 or (each.flags.c_contiguous and each.shape == finish.out.shape)
        for each in finish.operands
    )


def _stream(
    batch: Batch,
    packing: Packing,
    height: int,
    x: kp.Array,
    w: kp.Array,
    offsets: kp.Array,
    choices: kp.Array,
    finish: Finish,
) -> None:
    rows, inputs = x.size // x.shape[-1], x.shape[-1]
    shape = Tile(height, max(1, min(batch.isa.streams, _STREAMED_SUMS // height)))
    most = CHAIN * MOST_CHAINS if isinstance(packing, FloatPacking) else inputs
    for taken, part in _parts(batch, inputs, most, finish):
        encoded = _encode(batch, packing, height, some := x[..., taken], rows, stacked=False)
        tasks = len(encoded) * -(-offsets.shape[1] // shape.panels)
        read = len(encoded) * offsets.shape[1] * packing.panel_bytes(some.shape[-1])
        cost = read / _BYTES_PER_NANOSECOND
        cost += part.out.size * some.shape[-1] / packing.products_per_nanosecond
        starts = offsets + packing.panel_bytes(taken.start)
        arguments = packing, shape, encoded, w, starts, choices, rows
        part.launch(batch, products.multiply_streaming, tasks, cost, *arguments)


def _encode(
    batch: Batch, packing: Packing, height: int, x: kp.Array, rows: int, stacked: bool = True
) -> kp.Array:
    stack, tiles = x.shape[:-2] if stacked else (), -(-rows // height)
    shape = *stack, tiles, -(-x.shape[-1] // packing.block), height, packing.record_bytes
    x, encoded = dense_rows(batch, x), batch.temporary(shape, np.uint8)
    tasks = math.prod(stack) * tiles * height
    batch.launch(products.encode_row, tasks, x.size * 0.3, packing, x, rows, encoded)
    return encoded
