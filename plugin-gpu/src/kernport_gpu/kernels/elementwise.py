"""Kernels whose every result needs only a value or two: copies, expressions and rotations."""

from collections.abc import Sequence

import triton.language as tl

from kernport import Array, Expression
from kernport_gpu.kernels.common import (
    Const,
    Rows,
    Tuple,
    along,
    as_rows,
    fetch,
    jit,
    merged,
    own_tile,
    put,
    tile,
    tiles,
)
from kernport_gpu.kernels.formulas import evaluate
from kernport_gpu.launching import Queue, Strided, type_name
from kernport_gpu.steps import formula

AREA = 1024  # Eight values to a thread: two vectors of float32, or one of halves.


@jit
def copy_kernel(x: Strided, out: Strided, rows: Rows, height: Const, span: Const) -> None:
    row, column, inside = own_tile(rows, height, span)
    values = tl.load(along(x, rows.sizes, row, column), inside)
    if values.dtype.is_bf16() or out.start.dtype.element_ty.is_bf16():
        values = values.to(tl.float32)
    put(along(out, rows.sizes, row, column), values, inside)


@jit
def elementwise_kernel(
    steps: Const,
    constants: Tuple,
    working: Const,
    operands: Tuple,
    out: Strided,
    rows: Rows,
    height: Const,
    span: Const,
) -> None:
    row, column, inside = own_tile(rows, height, span)
    values: Tuple = ()
    for at in tl.static_range(len(operands)):
        values += (tl.load(along(operands[at], rows.sizes, row, column), inside).to(working),)
    put(along(out, rows.sizes, row, column), evaluate(steps, constants, values), inside)


@jit
def rope_kernel(
    x: Strided,
    cos: Strided,
    sin: Strided,
    out: Strided,
    rows: Rows,
    pairs: tl.tensor,
    interleaved: Const,
    height: Const,
    span: Const,
) -> None:
    row, column, inside = own_tile(rows, height, span)
    if interleaved:
        is_first, angle, partner = column % 2 == 0, column // 2, column ^ 1
    else:
        is_first = column < pairs
        angle = tl.where(is_first, column, column - pairs)
        partner = tl.where(is_first, column + pairs, column - pairs)
    turns = inside & (column < 2 * pairs)
    own = fetch(along(x, rows.sizes, row, column), inside)
    other = fetch(along(x, rows.sizes, row, partner), turns)
    cosine = fetch(along(cos, rows.sizes, row, angle), turns, 1.0)
    sine = fetch(along(sin, rows.sizes, row, angle), turns)
    turned = own * cosine + tl.where(is_first, -other, other) * sine
    put(along(out, rows.sizes, row, column), turned, inside)


def copy(queue: Queue, x: Array, out: Array) -> None:
    rows, (out, x), height, span = _tiled(out, x)
    queue.launch(copy_kernel, tiles(rows, height, span), x, out, rows, height=height, span=span)


def concat(queue: Queue, axis: int, arrays: Sequence[Array], out: Array) -> None:
    rest = out.swapaxes(0, axis)
    for x in (each.swapaxes(0, axis) for each in arrays):
        copy(queue, x, rest[: len(x)])
        rest = rest[len(x) :]


def elementwise(
    queue: Queue, expression: Expression, operands: Sequence[Array], out: Array
) -> None:
    rows, (out, *operands), height, span = _tiled(out, *operands)
    steps = formula(expression, out.dtype, *(x.dtype for x in operands))
    working = tl.dtype(type_name(steps.working))
    arguments = steps, steps.constants or None, working, tuple(operands), out, rows
    queue.launch(
        elementwise_kernel, tiles(rows, height, span), *arguments, height=height, span=span
    )


def rope(queue: Queue, x: Array, cos: Array, sin: Array, interleaved: bool, out: Array) -> None:
    rows, (out, x, cos, sin) = as_rows(out, x, cos, sin)
    height, span = tile(rows, AREA // 2)
    arguments = x, cos, sin, out, rows, cos.shape[-1], interleaved
    queue.launch(rope_kernel, tiles(rows, height, span), *arguments, height=height, span=span)


def _tiled(*arrays: Array) -> tuple[Rows, list[Array], int, int]:
    """Rows as long as the arrays allow. If one is transposed, square tiles serve both orders."""
    rows, views = as_rows(*merged(arrays, 0))
    crosswise = any(x.strides[-2] == x.dtype.itemsize < abs(x.strides[-1]) for x in views)
    return rows, views, *tile(rows, AREA, 32 if crosswise else None)
