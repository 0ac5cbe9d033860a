"""Kernels that move whole rows by index."""

import kernport as kp
from kernport.dtypes import as_dtype
from kernport.formats import FLOAT_FORMATS
from kernport_jit.kernel import Kernel
from kernport_jit.kernels.elementwise import as_bits, copy, dense_rows
from kernport_jit.kernels.formats import BLOCK_FORMATS, GROUP, BlockFormat
from kernport_jit.language import Array, Pointer, Span, Value, i64, loop, require, spans, where
from kernport_jit.runtime.batch import Batch


@Kernel
def gather_row(
    task: Value, format: BlockFormat | None, table: Array, indices: Array, out: Array
) -> None:
    row = table.at(_position(indices, task, table.shape[0]))
    result, width = out.row(task), out.shape[-1]
    if format is None:
        _copy_row(row, result, width)
    else:
        for block in loop(width // GROUP):
            result[Span(block * GROUP, GROUP)] = format.decode(row + block * format.block_bytes)


@Kernel
def scatter_matrix(task: Value, rows: Array, indices: Array, out: Array) -> None:
    """One matrix of the stack. It checks every index first, so a fault leaves `out` as it was."""
    source, destination = rows.row(task, inner=2), out.row(task, inner=2)
    for index in loop(indices.shape[0]):
        _position(indices, index, out.shape[-2])
    for index in loop(indices.shape[0]):
        result = destination.after(_position(indices, index, out.shape[-2]) * out.strides[-2])
        _copy_row(source.after(index * rows.strides[-2]), result, out.shape[-1])


def _position(indices: Array, which: Value, count: Value) -> Value:
    index = indices.row(which, inner=0)[0].to(i64)
    require((index >= -count) & (index < count))
    return where(index < 0, index + count, index)


def _copy_row(source: Pointer, destination: Pointer, width: Value) -> None:
    for span in spans(width, unroll=4):
        destination[span] = source[span]


def float_matrix(weights: kp.Weights) -> kp.Array:
    """Weights in a floating-point format, as an array."""
    return weights.data.view(as_dtype(FLOAT_FORMATS[weights.format]))


def gather_rows(
    batch: Batch, table: kp.Array | kp.Weights, indices: kp.Array, out: kp.Array
) -> None:
    format = BLOCK_FORMATS.get(table.format) if isinstance(table, kp.Weights) else None
    if isinstance(table, kp.Weights):
        table = table.data if format else float_matrix(table)
    else:
        table, out = as_bits(dense_rows(batch, table), out)
    batch.launch(gather_row, indices.size, out.size * 0.25, format, table, indices, out)


def scatter_rows(batch: Batch, rows: kp.Array, indices: kp.Array, out: kp.Array) -> None:
    dense = dense_rows(batch, out)
    source, destination = as_bits(dense_rows(batch, rows), dense)
    matrices = out.size // (out.shape[-2] * out.shape[-1])
    batch.launch(scatter_matrix, matrices, rows.size * 0.25, source, indices, destination)
    if dense is not out:
        copy(batch, dense, out)
