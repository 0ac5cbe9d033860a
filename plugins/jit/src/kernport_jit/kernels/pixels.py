"""Convolution and pooling with the channels last, where a vector holds channels of one pixel."""

import math
from itertools import product
from typing import cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import kernport as kp
from kernport_jit.kernel import Kernel
from kernport_jit.kernels import direct, winograd
from kernport_jit.kernels.elementwise import contiguous, copy, dense_rows
from kernport_jit.kernels.finish import Finish
from kernport_jit.kernels.formulas import Formula, ResultRow
from kernport_jit.kernels.packing import FloatPacking
from kernport_jit.kernels.prepared import once, pack, packing_of, panel_offsets
from kernport_jit.kernels.sources import Packed
from kernport_jit.kernels.tiles import type_of_sum
from kernport_jit.language import (
    Array,
    Operand,
    Pointer,
    Span,
    Type,
    Value,
    Var,
    constant,
    f32,
    fma,
    largest,
    loop,
    minimum,
    spans,
    where,
)
from kernport_jit.runtime.batch import Batch

_WINOGRAD_PIXELS = 150  # With fewer, reading four times the weights takes longer than it saves.


@Kernel
def slide_row(
    task: Value,
    kind: str,
    number: Type,
    x: Array,
    blank: Array,
    rows: Array,
    columns: Array,
    down: Value,
    across: Value,
    stride: Value,
    begin: Value,
    end: Value,
    weights: Array | None,
    formula: Formula,
    *arrays: Array,
) -> None:
    """Each channel on its own. `rows` and `columns` are tables of `_reach`, so nothing is padded.

    `down` and `across` are the dilation. From `begin` to `end`, the window is 3 x 3 and meets no
    side of the image: its weights stay in registers, and `blank` stands for a row above or below.
    The arrays are (pixels, channels).
    """
    entry, y = divmod(task, rows.shape[0])
    top, first_row, height = (rows.at(y)[word] for word in range(3))
    line = ResultRow.at(formula, arrays, task * columns.shape[0], 0)

    def empty(span: Span) -> Value:
        return constant(number.times(span.lanes), _filler(kind))

    def combined(total: Value, pixel: Value, weight: Value | None) -> Value:
        pixel = pixel.to(number)
        if weight is not None:
            return fma(pixel, weight.to(number), total)
        return largest(pixel, total) if kind == "max" else pixel + total

    def weight(row: Operand, column: Operand, span: Span) -> Value | None:
        return None if weights is None else weights.at(row, column)[span]

    def store(index: Value, span: Span, total: Value, width: Operand) -> None:
        mean = total / (height * width).to(number) if kind == "mean_inside" else total
        line.below(index).store(span, mean)

    for edge in loop(columns.shape[0] - (end - begin)):
        index = where(edge < begin, edge, edge + (end - begin))
        left, first_column, width = (columns.at(index)[word] for word in range(3))
        for span in spans(x.shape[3], unroll=4):
            total = Var(empty(span))
            for row in loop(height):
                for column in loop(width):
                    pixel = x.at(entry, top + row * down, left + column * across)[span]
                    factor = weight(first_row + row, first_column + column, span)
                    total.value = combined(total.value, pixel, factor)
            store(index, span, total.value, width)

    first = columns.at(minimum(begin, columns.shape[0] - 1))[0]
    starts, gap, step = [], across * x.strides[2], stride * x.strides[2]
    for tap in range(3):
        inside = (first_row <= tap) & (first_row + height > tap)
        start = x.at(entry, top + (tap - first_row) * down).location
        start = where(inside, start, blank.data.location) + first * x.strides[2]
        starts.append(Pointer.at(start, x.data.element))
    for span in spans(where(begin < end, x.shape[3], 0)):
        factors = [[weight(row, column, span) for column in range(3)] for row in range(3)]
        for index in loop(end - begin):
            sums, pixels = [empty(span)] * 3, [each.after(index * step) for each in starts]
            for r, c in product(range(3), repeat=2):
                sums[r] = combined(sums[r], pixels[r].after(c * gap)[span], factors[r][c])
            store(begin + index, span, combined(combined(sums[0], sums[1], None), sums[2], None), 3)


def _filler(kind: str) -> float:
    return -np.inf if kind == "max" else 0.0


def conv2d(
    batch: Batch,
    x: kp.Array,
    filters: kp.Weights,
    window: kp.Window,
    groups: int,
    finish: Finish,
) -> None:
    (outputs, inputs), channels = filters.shape, x.shape[3]
    packing = cast(FloatPacking, packing_of(batch, filters))
    finish = finish._replace(operands=tuple(contiguous(batch, each) for each in finish.operands))
    if groups == channels == outputs:
        taps = filters.prepared("taps", lambda: kp.dequantize(filters).T.copy())
        if not filters.prepared("finite", lambda: np.isfinite(taps).all()):
            # The kernel skips padding, whose product with such a filter is NaN.
            x, window = _padded(batch, x, window), window._replace(padding=((0, 0), (0, 0)))
        _slide(batch, "sum", x, window, taps.reshape(*window.size, outputs), finish)
    elif winograd.suits(
        window, groups, min(channels, outputs), finish.out.shape[:3], _WINOGRAD_PIXELS
    ):
        transformed = once(
            batch,
            filters,
            (packing, "winograd"),
            lambda now: winograd.prepare(now, packing, filters.data, channels_last=True),
        )
        winograd.convolve(batch, dense_rows(batch, x), transformed, window, finish)
    else:
        split = groups, outputs // groups
        w = once(
            batch,
            filters,
            (packing, groups),
            lambda now: pack(now, packing, filters.data.reshape(*split, -1), inputs),
        )
        rows, offsets = _windows(batch, x, window, groups)
        finish = finish.view(lambda each: each.reshape(-1, *split).swapaxes(0, 1))
        direct.multiply(batch, packing, Packed, rows, w, panel_offsets(w), finish, offsets)


def pool2d(batch: Batch, kind: str, x: kp.Array, window: kp.Window, out: kp.Array) -> None:
    finish = Finish(out).scale(1 / math.prod(window.size) if kind == "mean" else 1)
    _slide(batch, kind, x, window, None, finish)


def _windows(
    batch: Batch, x: kp.Array, window: kp.Window, groups: int
) -> tuple[kp.Array, list[int]]:
    """The first run of each group's window at each position, and the offsets of all its runs."""
    x = _padded(batch, x, window)
    (entries, _, _, channels), (height, width) = x.shape, window.size
    if window.size == window.stride == (1, 1):
        return x.reshape(-1, groups, channels // groups).swapaxes(0, 1), [0]
    whole = width if groups == window.dilation[1] == 1 else 1  # A row of the window is one run.
    down, across = window._replace(padding=((0, 0), (0, 0))).positions(x.shape[:3])
    runs = sliding_window_view(x.reshape(entries, x.shape[1], -1), whole * channels, 2)
    runs = runs[:, :: window.stride[0], :: window.stride[1] * channels][:, :down, :across]
    offsets = [
        row * window.dilation[0] * x.strides[1] + column * window.dilation[1] * x.strides[2]
        for row, column in np.ndindex(height, width // whole)
    ]
    return np.moveaxis(runs.reshape(entries, down, across, groups, -1), 3, 0), offsets


def _padded(batch: Batch, x: kp.Array, window: kp.Window) -> kp.Array:
    """As contiguous float32."""
    (entries, height, width, channels), ((top, bottom), (left, right)) = x.shape, window.padding
    if not top + bottom + left + right and x.flags.c_contiguous and x.dtype == np.float32:
        return x
    shape = entries, top + height + bottom, left + width + right, channels
    padded, zero = batch.temporary(shape, np.float32), np.zeros((), np.float32)
    rows = padded[:, top : top + height]
    edges = (
        padded[:, :top],
        padded[:, top + height :],
        rows[:, :, :left],
        rows[:, :, left + width :],
    )
    for edge in edges:
        if edge.size:
            copy(batch, zero, edge)
    copy(batch, x, rows[:, :, left : left + width])
    return padded


def _slide(
    batch: Batch,
    kind: str,
    x: kp.Array,
    window: kp.Window,
    weights: kp.Array | None,
    finish: Finish,
) -> None:
    entries, height, _, channels = finish.out.shape
    rows, columns = (_reach(x, window, finish.out, axis) for axis in (0, 1))
    inner = np.flatnonzero((columns[:, 2] == 3) & (window.size == (3, 3))).tolist() or [0, -1]
    x = contiguous(batch, x)
    blank, steps = (
        np.full(x.shape[2:], _filler(kind), x.dtype),
        (*window.dilation, window.stride[1]),
    )
    number = f32 if kind == "max" else type_of_sum(math.prod(window.size))
    arguments = kind, number, x, blank, rows, columns, *steps, inner[0], inner[-1] + 1, weights
    cost = finish.out.size * (math.prod(window.size) + 4) * 0.04
    flat = finish.view(lambda each: each.reshape(-1, channels))
    flat.launch(batch, slide_row, entries * height, cost, *arguments)


def _reach(x: kp.Array, window: kp.Window, out: kp.Array, axis: int) -> kp.Array:
    """At each position along an axis, the window's first pixel inside, its tap, and how many."""
    starts = np.arange(out.shape[1 + axis]) * window.stride[axis] - window.padding[axis][0]
    step = window.dilation[axis]
    first, stop = (
        np.clip(-((starts - edge) // step), 0, window.size[axis]) for edge in (0, x.shape[1 + axis])
    )
    return np.stack([starts + first * step, first, stop - first], 1)
