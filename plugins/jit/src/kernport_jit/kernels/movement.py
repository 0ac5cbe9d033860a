"""Kernels that move whole rows by index."""

import numpy as np

import kernport as kp
from kernport_jit.kernel import Kernel
from kernport_jit.kernels.elementwise import copy, dense_rows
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
        for block in loop(width // GROUP):
            result[Span(block * GROUP, GROUP)] = format.decode(row + block * format.block_bytes)


@Kernel
def scatter_matrix(task: Value, rows: Array, indices: Array, out: Stored) -> None:
    """One matrix of the stack. It checks every index first, so a fault leaves `out` as it was."""
    source, destination = rows.row(task, inner=2), out.row(task, inner=2)
    for index in loop(indices.shape[0]):
        _position(indices, index, out.shape[-2])
    for index in loop(indices.shape[0]):
        result = destination.after(_position(indices, index, out.shape[-2]) * out.strides[-2])
        _copy_row(source.after(index * rows.strides[-2]), result, out.shape[-1])


def _position(indices: Array, which: Value, count: Value) -> Value:
    index = read_index(indices, which)
    require((index >= -count) & (index < count))
    return where(index < 0, index + count, index)


def _copy_row(source: Pointer, destination: Pointer, width: Value) -> None:
    for span in spans(width, unroll=4):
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
    matrices = out.size // (out.shape[-2] * out.shape[-1])
    batch.launch(scatter_matrix, matrices, rows.nbytes / 16, source, as_words(indices), destination)
    if dense is not out:
        copy(batch, dense, out)
