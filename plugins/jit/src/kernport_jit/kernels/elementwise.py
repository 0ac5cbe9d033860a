"""Any elementwise expression as one pass over memory. A copy is the simplest expression."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import kernport as kp
from kernport_jit.kernel import Kernel
from kernport_jit.kernels.formulas import Formula, ResultRow
from kernport_jit.language import Array, Value, ceil_div, loop, minimum, spans, target, transpose
from kernport_jit.runtime.batch import Batch

#: `np.nditer` takes 64 operands, `out` among them.
MAX_OPERANDS = 63
IDENTITY = kp.Expression.input(0)

_CHUNK = 4096
_SQUARE = 64  # The side of a task in transposing, which then fills whole cache lines both ways.
_NARROW = 8  # No side of a square is longer.
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


@Kernel
def evaluate(task: Value, formula: Formula, height: Value, *arrays: Array) -> None:
    """A chunk of one long row, or up to `height` short rows. The arrays have one shape."""
    rows, width = arrays[-1].shape[-2], arrays[-1].shape[-1]
    rest, chunk = divmod(task, ceil_div(width, _CHUNK))
    matrix, band = divmod(rest, ceil_div(rows, height))
    first = ResultRow.at(formula, arrays, matrix * rows + band * height, chunk * _CHUNK)
    for index in loop(minimum(rows - band * height, height)):
        row = first.below(index)
        for span in spans(minimum(width - chunk * _CHUNK, _CHUNK), unroll=4):
            row.store(span)


@Kernel
def transpose_square(task: Value, x: Array, out: Array) -> None:
    """x is contiguous down its columns. Squares at the edges overlap their neighbours."""
    side, rows, columns = target().side, out.shape[-2], out.shape[-1]
    rest, across = divmod(task, ceil_div(columns, _SQUARE))
    matrix, down = divmod(rest, ceil_div(rows, _SQUARE))
    source, result = x.row(matrix, inner=2), out.row(matrix, inner=2)
    for row in loop(down * _SQUARE, minimum((down + 1) * _SQUARE, rows), side):
        for column in loop(across * _SQUARE, minimum((across + 1) * _SQUARE, columns), side):
            top, left = minimum(row, rows - side), minimum(column, columns - side)
            loaded = [(source + top).after((left + i) * x.strides[-1]) for i in range(side)]
            for i, vector in enumerate(transpose([each.load(side) for each in loaded])):
                (result + left).after((top + i) * out.strides[-2]).store(vector)


@Kernel
def copy_columns(task: Value, x: Array, out: Array) -> None:
    """A chunk of each of a few columns, element by element, which beats a vector's scatter."""
    matrix, chunk = divmod(task, ceil_div(out.shape[-2], _CHUNK))
    for column in loop(out.shape[-1]):
        source, result = (
            each.row(matrix, inner=2).after(column * each.strides[-1]).every(each.strides[-2])
            for each in (x, out)
        )
        for row in loop(chunk * _CHUNK, minimum((chunk + 1) * _CHUNK, out.shape[-2])):
            result[row] = source[row]


def elementwise(batch: Batch, expression: kp.Expression, *arrays: kp.Array) -> None:
    """The last array is the result."""
    # The iterator broadcasts, and merges the axes that follow one another in every array.
    access: Any = [["readonly"]] * (len(arrays) - 1) + [["writeonly"]]
    views = np.nditer(arrays, op_flags=access, order="C").itviews
    *inputs, out = (view[(None,) * (2 - view.ndim)] for view in views)
    is_copy = expression is IDENTITY and inputs[0].dtype == out.dtype
    if is_copy and out.shape[-1] < _NARROW < out.shape[-2] and out.itemsize == 4:
        tasks = out.size // math.prod(out.shape[-2:]) * -(-out.shape[-2] // _CHUNK)
        batch.launch(copy_columns, tasks, out.size * 0.4, *as_bits(*inputs, out))
        return
    for index, x in enumerate(inputs):
        if (axis := _transposed_axis(x)) is not None:
            direct = is_copy and has_dense_rows(out)
            inputs[index] = out if direct else batch.temporary(x.shape, x.dtype)
            _transpose(batch, *as_bits(x.swapaxes(axis, -2), inputs[index].swapaxes(axis, -2)))
            if direct:
                return
    *_, rows, width = out.shape
    height = max(1, _CHUNK // max(width, 16))
    tasks = out.size // (rows * width) * -(-rows // height) * -(-width // _CHUNK)
    cost = out.size * (0.08 * len(arrays) + 0.3 * _is_costly(expression) + 5 / width)
    batch.launch(
        evaluate, tasks, cost, Formula.of(expression, [*inputs, out]), height, *inputs, out
    )


def _is_costly(expression: kp.Expression) -> bool:
    inputs, cheap = [False] * expression.arity, {"add", "subtract", "multiply", "maximum"}
    return expression.evaluate(
        inputs, lambda _: False, lambda name, *xs: name not in cheap or any(xs)
    )


def _transposed_axis(x: kp.Array) -> int | None:
    """The contiguous axis of an array whose rows would have to be gathered."""
    if x.strides[-1] in (0, x.itemsize) or x.shape[-1] < _NARROW or x.itemsize > 4:
        return None
    axes = (axis for axis in range(x.ndim - 1) if x.strides[axis] == x.itemsize)
    return next((axis for axis in axes if x.shape[axis] >= _NARROW), None)


def _transpose(batch: Batch, x: kp.Array, out: kp.Array) -> None:
    *_, rows, columns = out.shape
    tasks = out.size // (rows * columns) * -(-rows // _SQUARE) * -(-columns // _SQUARE)
    batch.launch(transpose_square, tasks, out.size * 0.4, x, out)


def as_bits(*arrays: kp.Array) -> tuple[kp.Array, ...]:
    """Arrays of one dtype as unsigned integers, which any kernel can move. Others as they are."""
    if any(array.dtype != arrays[0].dtype for array in arrays):
        return arrays
    return tuple(array.view(_UNSIGNED[array.itemsize]) for array in arrays)


def copy(batch: Batch, x: kp.Array, out: kp.Array) -> None:
    elementwise(batch, IDENTITY, *as_bits(x, out))


def contiguous(batch: Batch, x: kp.Array) -> kp.Array:
    """The array itself if it is C-contiguous, or else a copy that is."""
    if not x.flags.c_contiguous:
        copy(batch, x, x := batch.temporary(x.shape, x.dtype))
    return x


def has_dense_rows(x: kp.Array) -> bool:
    return bool(x.strides[-1] == x.itemsize or x.shape[-1] == 1)


def dense_rows(batch: Batch, x: kp.Array) -> kp.Array:
    """The array itself if its last axis is contiguous, or else a copy whose axis is."""
    if x is None or has_dense_rows(x):
        return x
    copy(batch, x, dense := batch.temporary(x.shape, x.dtype))
    return dense


@contextmanager
def dense_result(batch: Batch, out: kp.Array) -> Iterator[kp.Array]:
    """Where a kernel that writes contiguous rows should put what belongs in `out`."""
    result = out if has_dense_rows(out) else batch.temporary(out.shape, out.dtype)
    yield result
    if result is not out:
        copy(batch, result, out)
