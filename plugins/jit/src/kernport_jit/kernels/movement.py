"""Kernels that move whole rows by index."""

import numpy as np

import kernport as kp
from kernport_jit.kernel import Kernel
from kernport_jit.kernels.elementwise import as_bits, copy, dense_rows
from kernport_jit.kernels.formats import FORMATS, GROUP, BlockFormat
from kernport_jit.kernels.indices import as_words, read_index
from kernport_jit.language import (
    Array,
    Pointer,
    Span,
    Stored,
    Type,
    Value,
    loop,
    require,
    spans,
    target,
    u8,
    where,
)
from kernport_jit.language.types import type_of
from kernport_jit.runtime.batch import Batch


@Kernel
def gather_row(
    task: Value, format: BlockFormat | Type, table: Array, indices: Array, out: Array
) -> None:
    """The table comes as bytes."""
    row = table.at(_position(indices, task, table.shape[0]))
    result, width = out.row(task), out.shape[-1]
    if isinstance(format, Type):
        _copy_row(row.view(format), result, width)
    else:
        size = GROUP * format.groups
        for block in loop(width // size):
            for index, weights in enumerate(format.decode(row + block * format.block_bytes)):
                result[Span(block * size + index * format.span, format.span)] = weights


@Kernel
def scatter_matrix(task: Value, rows: Array, indices: Array, out: Stored) -> None:
    """One matrix of the stack. It checks every index first, so a fault leaves `out` as it was."""
    source, destination = rows.row(task, inner=2), out.row(task, inner=2)
    count = rows.shape[-2]
    for index in loop(count):
        _position(indices, task * count + index, out.shape[-2])
    for index in loop(count):
        position = _position(indices, task * count + index, out.shape[-2])
        result = destination.after(position * out.strides[-2])
        _copy_row(source.after(index * rows.strides[-2]), result, out.shape[-1])


@Kernel
def gather_elements(row: Value, x: Array, indices: Array, out: Array) -> None:
    values, result = (each.row(row).every(each.strides[-1]) for each in (x, out))
    for index in loop(out.shape[-1]):
        result[index] = values[_position(indices, row * out.shape[-1] + index, x.shape[-1])]


def _position(indices: Array, which: Value, count: Value) -> Value:
    index = read_index(indices, which)
    require((index >= -count) & (index < count))
    return where(index < 0, index + count, index)


def _copy_row(source: Pointer, destination: Pointer, width: Value) -> None:
    lanes = target().lanes * (4 if source.element == u8 else 1)
    for span in spans(width, unroll=4, lanes=lanes):
        destination[span] = source[span]


def gather_rows(
    batch: Batch, table: kp.Array | kp.Weights, indices: kp.Array, out: kp.Array
) -> None:
    if isinstance(table, kp.Weights):
        format, table = FORMATS[table.format], table.data
    elif table.dtype == out.dtype:
        format, out = u8, out.view(np.uint8)
    else:
        format = type_of(table.dtype)
    table = dense_rows(batch, table).view(np.uint8)
    batch.launch(gather_row, indices.size, out.nbytes / 16, format, table, as_words(indices), out)


def scatter_rows(batch: Batch, rows: kp.Array, indices: kp.Array, out: kp.Array) -> None:
    source, destination = dense_rows(batch, rows), (dense := dense_rows(batch, out))
    if rows.dtype == out.dtype:
        source, destination = source.view(np.uint8), destination.view(np.uint8)
    words = as_words(np.broadcast_to(indices, rows.shape[:-1]))
    matrices = out.size // (out.shape[-2] * out.shape[-1])
    batch.launch(scatter_matrix, matrices, rows.nbytes / 16, source, words, destination)
    if dense is not out:
        copy(batch, dense, out)


def gather_along(batch: Batch, x: kp.Array, indices: kp.Array, axis: int, out: kp.Array) -> None:
    x, indices, out = (each.swapaxes(axis, -1) for each in (x, indices, out))
    (x, out), rows = as_bits(x, out), out.size // out.shape[-1]
    batch.launch(gather_elements, rows, out.size * 4, x, as_words(indices), out)


def concat(batch: Batch, axis: int, *arrays: kp.Array) -> None:
    """The last array is the result."""
    *parts, out = arrays
    ends = np.cumsum([part.shape[axis] for part in parts])
    for part, place in zip(parts, np.split(out, ends[:-1], axis), strict=True):
        copy(batch, part, place)
