"""Products on the matrix unit.

A tile holds the transpose of its part of the result. That makes the weights the left operand,
the one that a matrix unit can take from registers, where packed weights are unpacked.
"""

import math
from typing import NamedTuple

import numpy as np
import triton.language as tl

from kernport import Array
from kernport.dtypes import DType, as_dtype
from kernport_gpu.kernels.common import (
    Const,
    Tensor,
    Tuple,
    fetch,
    is_roomy,
    jit,
    pieces,
    power_of_two,
)
from kernport_gpu.kernels.finish import Ending, Product, combine_kernel, element, finish
from kernport_gpu.kernels.packing import Packed, unpack
from kernport_gpu.launching import Queue, Strided

_BAND = tl.constexpr(8)  # Tiles run in bands so many rows high, whose operands share the cache.
_LONGEST_SUM = 1 << 16  # Past so many terms of one sign, float32 keeps fewer than five digits.


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


@jit
def matmul_kernel(
    x: Strided,
    w: Tuple,
    factors: Strided,
    ending: Ending,
    product: Product,
    share: Tensor,
    packed: Const,
    precise: Const,
    height: Const,
    span: Const,
    depth: Const,
) -> None:
    """With a `share` of the inner axis each, the batch's entries are parts of one product."""
    down, across = tl.cdiv(product.rows, height), tl.cdiv(product.columns, span)
    entry, number = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    top, number = number // (_BAND * across) * _BAND, number % (_BAND * across)
    band = tl.minimum(down - top, _BAND)
    row = ((top + number % band) * height + tl.arange(0, height))[None, :]
    column = (number // band * span + tl.arange(0, span))[:, None]
    start, stop, source = 0, product.inner, entry
    if share is not None:
        start, stop, source = entry * share, tl.minimum(entry * share + share, stop), 0

    step = tl.arange(0, depth)
    right = element(x, product.batch, source, row, start + step[:, None])
    if not packed:
        left = element(w, product.batch, source, column, start + step[None, :])
    total = tl.zeros((span, height), tl.float32)
    for first in range(start, stop, depth):
        values = tl.load(right, (step[:, None] < stop - first) & (row < product.rows), 0.0)
        right += depth * x.strides[-1]
        if packed:
            weights = unpack(
                w, tl.minimum(column, product.columns - 1), first, product.inner, depth
            )
        else:
            weights = tl.load(
                left, (step[None, :] < stop - first) & (column < product.columns), 0.0
            )
            left += depth * w.strides[-1]
        if precise:
            total = tl.dot(weights.to(tl.float32), values.to(tl.float32), total, "ieee")
        else:
            total = tl.dot(weights.to(values.dtype), values, total)
    if factors is not None:
        total *= fetch(factors.start + source * product.rows + row, row < product.rows)
    finish(total, ending, product, entry, row, column)


def operand_type(w: Array | Packed) -> DType:
    """The type in which the matrix unit takes these weights."""
    if isinstance(w, Packed):
        return np.dtype(np.float16 if w.fits_half else np.float32)
    return as_dtype(w.dtype)


def matmul(
    queue: Queue, x: Array, w: Array | Packed, factors: Array, ending: Ending, product: Product
) -> None:
    """Operands of different types meet in float32. Each row of x is scaled by its factor."""
    packed, precise = isinstance(w, Packed), not x.dtype == operand_type(w) != np.float32
    tile = _choose_tile(queue, product, packed, precise)
    count = _count_tiles(product, tile)

    def launch(ending: Ending, product: Product, share: int | None) -> None:
        queue.launch(
            matmul_kernel,
            _count_tiles(product, tile),
            *(x, w, factors, ending, product, share, packed, precise),
            warps=tile.warps,
            stages=tile.stages,
            height=tile.rows,
            span=tile.columns,
            depth=tile.depth,
        )

    # Too few tiles leave most of the GPU idle, and then they are cut along the inner axis too.
    parts = min(2 * queue.driver.processors // count, product.inner // 256, 16)
    parts = max(parts if parts >= 3 else 1, pieces(product.inner, _LONGEST_SUM))
    if parts == 1 or product.batch != (1,):
        launch(ending, product, None)
        return
    share = pieces(pieces(product.inner, parts), tile.depth) * tile.depth
    parts = pieces(product.inner, share)
    partial = queue.scratch((parts, product.rows, product.columns), np.float32)
    launch(Ending(partial), product._replace(batch=(parts,)), share)
    programs = pieces(product.rows, 4) * pieces(product.columns, 128)
    queue.launch(combine_kernel, programs, partial, parts, ending, product, height=4, span=128)


def _choose_tile(queue: Queue, product: Product, packed: bool, precise: bool) -> Tile:
    """The largest that leaves few processors without one. Larger tiles reuse more of each load."""
    rows = power_of_two(product.rows, 16)
    small = Tile(min(rows, 128), 64, 64 if rows > 32 else 128, 4, 4)
    if precise:
        depth = 32 if packed else 16  # Weights are unpacked 32 at a time.
        choices = [Tile(128, 128, depth, 8, 3), Tile(min(rows, 64), 64, 32, 4, 2)]
    elif is_roomy(queue):
        choices = [Tile(256, 128, 64, 8, 3), Tile(128, 128, 64, 8, 4), small]
    else:
        choices = [Tile(128, 128, 32, 8, 3), small._replace(stages=2)]
    enough = 0.9 * queue.driver.processors
    fitting = (each for each in choices if each.rows <= rows)
    return next((each for each in fitting if _count_tiles(product, each) >= enough), choices[-1])


def _count_tiles(product: Product, tile: Tile) -> int:
    across = pieces(product.columns, tile.columns)
    return int(math.prod(product.batch) * pieces(product.rows, tile.rows) * across)
