"""Sums, extremes and ranks along one axis."""

import math

import triton.language as tl

from kernport import Array
from kernport_gpu.kernels.common import (
    INFINITY,
    Const,
    Rows,
    Tensor,
    along,
    as_rows,
    fetch,
    jit,
    own_tile,
    pieces,
    put,
    tile,
    tiles,
)
from kernport_gpu.launching import Queue, Strided

AREA = 4096

_LOWEST = tl.constexpr(-(2**63))
_LAST_PLACE = tl.constexpr(2**31 - 1)
_NAN = tl.constexpr(math.nan)


@jit
def rank_key(values: Tensor, place: Tensor) -> Tensor:
    """An integer that is larger for a larger value, and largest for NaN. Ties go to the first."""
    bits = values.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    order = tl.where(values != values, 0x7FFFFFFF, tl.where(bits < 0, -size, size))
    return order.to(tl.int64) << 32 | (_LAST_PLACE - place)


@jit
def reduce_kernel(
    kind: Const,
    x: Strided,
    out: Strided,
    rows: Rows,
    share: Tensor,
    divisor: Tensor,
    height: Const,
    span: Const,
) -> None:
    """Each `share` of a row gives a result. With no divisor, that is still to be reduced again."""
    parts = tl.cdiv(rows.width, share)
    part, lane = tl.program_id(0) % parts, tl.arange(0, span)[None, :]
    row = tl.program_id(0) // parts * height + tl.arange(0, height)[:, None]
    if kind == "argmax":
        so_far = tl.full((height, span), _LOWEST, tl.int64)
    elif kind == "sum":
        so_far = tl.zeros((height, span), tl.float32)
    else:
        so_far = tl.full((height, span), -INFINITY, tl.float32)
    sign: tl.constexpr = -1.0 if kind == "min" else 1.0

    for first in range(0, tl.minimum(share, rows.width - part * share), span):
        column = part * share + first + lane
        inside = (row < rows.total) & (column < rows.width)
        places = along(x, rows.sizes, row, column)
        if kind == "sum":
            so_far += fetch(places, inside)
        elif kind != "argmax":
            values = sign * fetch(places, inside, -sign * INFINITY)
            so_far = tl.maximum(so_far, values, tl.PropagateNan.ALL)
        elif places.dtype.element_ty.is_int64():
            so_far = tl.maximum(so_far, tl.load(places, inside, _LOWEST))
        else:
            keys = rank_key(fetch(places, inside), column)
            so_far = tl.maximum(so_far, tl.where(inside, keys, so_far))

    if kind == "sum":
        result = tl.sum(so_far, 1, keep_dims=True)
        if divisor is not None:
            result = tl.div_rn(result, divisor)
    elif kind == "argmax":
        result = tl.max(so_far, 1, keep_dims=True)
        if divisor is not None:
            result = _LAST_PLACE - (result & _LAST_PLACE)
    else:
        has_nan = tl.max((so_far != so_far).to(tl.int32), 1, keep_dims=True) > 0
        result = tl.where(has_nan, _NAN, sign * tl.max(so_far, 1, keep_dims=True))
    put(along(out, rows.sizes, row, part), result, row < rows.total)


@jit
def top_k_kernel(
    x: Strided, out: Strided, rows: Rows, count: Tensor, height: Const, span: Const
) -> None:
    """A value's rank is the number of those that come before it."""
    row, column, inside = own_tile(rows, height, span)
    keys = rank_key(fetch(along(x, rows.sizes, row, column), inside), column)
    rank = tl.zeros((height, span), tl.int32)
    for first in range(0, rows.width, span):
        place = first + tl.arange(0, span)[None, :]
        exists = (row < rows.total) & (place < rows.width)
        others = rank_key(fetch(along(x, rows.sizes, row, place), exists), place)
        ahead = exists[:, None, :] & (others[:, None, :] > keys[:, :, None])
        rank += tl.sum(ahead.to(tl.int32), 2)
    put(along(out, rows.sizes, row, rank), column + tl.zeros_like(rank), inside & (rank < count))


def reduce(queue: Queue, kind: str, x: Array, axis: int, out: Array) -> None:
    """A few long rows are cut up, to give every processor work, and the parts reduced again."""
    rows, (x, out) = as_rows(x.swapaxes(axis, -1), out.swapaxes(axis, -1))
    kind, divisor = ("sum", float(rows.width)) if kind == "mean" else (kind, 1.0)
    crosswise = abs(x.strides[-1]) > abs(x.strides[-2]) > 0
    height, span = tile(rows, AREA, 64 if crosswise else None)
    blocks = pieces(rows.total, height)
    wanted = min(pieces(8 * queue.driver.processors, blocks), pieces(rows.width, 4 * span))
    share = pieces(pieces(rows.width, wanted), span) * span
    if (parts := pieces(rows.width, share)) > 1:
        partial = queue.scratch((*rows.sizes, parts), "i8" if kind == "argmax" else "f4")
        first_stage = kind, x, partial, rows, share, None
        queue.launch(reduce_kernel, blocks * parts, *first_stage, height=height, span=span)
        x, rows = partial, rows._replace(width=parts)
        height, span = tile(rows, AREA)
    arguments = kind, x, out, rows, pieces(rows.width, span) * span, divisor
    queue.launch(reduce_kernel, pieces(rows.total, height), *arguments, height=height, span=span)


def top_k(queue: Queue, x: Array, axis: int, out: Array) -> None:
    rows, (x, out) = as_rows(x.swapaxes(axis, -1), out.swapaxes(axis, -1))
    _, span = tile(rows, 128)
    arguments = x, out, rows, out.shape[-1]
    queue.launch(top_k_kernel, tiles(rows, 1, span), *arguments, height=1, span=span)
