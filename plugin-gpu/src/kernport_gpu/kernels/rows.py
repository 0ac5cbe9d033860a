"""Kernels that follow indices. A bad index is reported, and touches no memory."""

import triton.language as tl

from kernport import Array, Weights
from kernport_gpu.kernels.common import (
    Const,
    Rows,
    Tensor,
    Tuple,
    along,
    as_rows,
    jit,
    locate,
    merged,
    own_tile,
    put,
    report,
    tile,
    tiles,
)
from kernport_gpu.kernels.packing import Packed, resident, unpack
from kernport_gpu.launching import Queue, Strided

AREA = 1024
_LOOKED_AT_ONCE = tl.constexpr(128)


@jit
def _load_index(places: Tensor, mask: Tensor, size: Tensor, fault: Tuple) -> Tuple:
    """The index counted from the start, or 0 if it is bad, and whether it is good."""
    given = tl.load(places, mask, 0).to(tl.int64)
    index = (
        tl.where(given < 0, given + size, given)
        if places.dtype.element_ty.is_int_signed()
        else given
    )
    good = (index >= 0) & (index < size)
    if fault is not None:
        report(fault, given, mask & ~good)
    return tl.where(good, index, 0).to(tl.int32), mask & good


@jit
def gather_rows_kernel(
    table: Tuple,
    size: Tensor,
    indices: Strided,
    out: Strided,
    rows: Rows,
    fault: Strided,
    packed: Const,
    height: Const,
    span: Const,
) -> None:
    row, column, inside = own_tile(rows, height, span)
    index, _ = _load_index(locate(indices, rows.sizes, row), row < rows.total, size, fault)
    if packed:
        first = tl.program_id(0) % tl.cdiv(rows.width, span) * span
        values = unpack(table, index, first, rows.width, span)
    else:
        values = tl.load(along(table, (size,), index, column), inside)
    put(along(out, rows.sizes, row, column), values, inside)


@jit
def gather_along_kernel(
    x: Strided,
    size: Tensor,
    indices: Strided,
    out: Strided,
    rows: Rows,
    fault: Strided,
    height: Const,
    span: Const,
) -> None:
    row, column, inside = own_tile(rows, height, span)
    index, good = _load_index(along(indices, rows.sizes, row, column), inside, size, fault)
    put(along(out, rows.sizes, row, column), tl.load(along(x, rows.sizes, row, index), good), good)


@jit
def scatter_rows_kernel(
    x: Strided,
    size: Tensor,
    indices: Strided,
    out: Strided,
    rows: Rows,
    matrices: Tuple,
    fault: Strided,
    height: Const,
    span: Const,
) -> None:
    """A row is dropped if a later one has the same index, so the order of programs cannot show."""
    row, column, inside = own_tile(rows, height, span)
    count = rows.sizes[-1]
    matrix, place = row // count, row % count
    own = locate(indices, matrices, matrix)
    index, wins = _load_index(own + place * indices.strides[-2], row < rows.total, size, fault)
    for first in range(tl.min(place) + 1, count, _LOOKED_AT_ONCE):
        later = first + tl.arange(0, _LOOKED_AT_ONCE)[None, :]
        exists = (row < rows.total) & (later > place) & (later < count)
        other, good = _load_index(own + later * indices.strides[-2], exists, size, None)
        wins &= tl.max((good & (other == index)).to(tl.int32), 1, keep_dims=True) == 0
    values = tl.load(along(x, rows.sizes, row, column), inside)
    if values.dtype.is_bf16() or out.start.dtype.element_ty.is_bf16():
        values = values.to(tl.float32)
    put(along(out, matrices, matrix, column) + index * out.strides[-2], values, inside & wins)


def gather_rows(queue: Queue, table: Array | Weights, indices: Array, out: Array) -> None:
    source = resident(queue.device, [table]) if isinstance(table, Weights) else table
    rows, (out, indices) = as_rows(out, indices[..., None])
    height, span = tile(rows, AREA)
    arguments = source, table.shape[0], indices, out, rows, queue.device.fault
    programs, packed = tiles(rows, height, span), isinstance(source, Packed)
    queue.launch(gather_rows_kernel, programs, *arguments, packed, height=height, span=span)


def gather_along(queue: Queue, x: Array, indices: Array, axis: int, out: Array) -> None:
    rows, (out, x, indices) = as_rows(*(each.swapaxes(axis, -1) for each in (out, x, indices)))
    height, span = tile(rows, AREA)
    arguments = x, x.shape[-1], indices, out, rows, queue.device.fault
    queue.launch(
        gather_along_kernel, tiles(rows, height, span), *arguments, height=height, span=span
    )


def scatter_rows(queue: Queue, x: Array, indices: Array, out: Array) -> None:
    x, indices, out = merged([x, indices.broadcast_to(x.shape[:-1])[..., None], out], 2)
    rows = Rows(x.shape[:-1], x.size // x.shape[-1], x.shape[-1])
    height, span = tile(rows, AREA // 2)
    arguments = x, out.shape[-2], indices, out, rows, x.shape[:-2], queue.device.fault
    queue.launch(
        scatter_rows_kernel, tiles(rows, height, span), *arguments, height=height, span=span
    )
