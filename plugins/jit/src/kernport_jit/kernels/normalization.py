"""Kernels that rescale rows. Each task is one row."""

import numpy as np

import kernport as kp
from kernport_jit.kernel import Kernel
from kernport_jit.kernels.elementwise import copy, dense_rows
from kernport_jit.language import (
    Array,
    Value,
    Var,
    add_lanes,
    constant,
    exp_of_negative,
    f32,
    maximum,
    reduce,
    spans,
    sqrt,
    target,
    zeros,
)
from kernport_jit.runtime.batch import Batch


@Kernel
def rms_norm_row(row: Value, x: Array, weight: Array | None, eps: Value, out: Array) -> None:
    values, result, width, lanes = x.row(row), out.row(row), x.shape[-1], target().lanes
    squares = Var(zeros(lanes))
    for span in spans(width, unroll=4):
        squares.value += add_lanes(values[span] * values[span], lanes)
    scale = 1.0 / sqrt(add_lanes(squares.value) / width.to(f32) + eps)
    for span in spans(width, unroll=4):
        normed = values[span] * scale
        result[span] = normed if weight is None else normed * weight.data[span]


@Kernel
def softmax_row(row: Value, x: Array, out: Array) -> None:
    values, result, width, lanes = x.row(row), out.row(row), x.shape[-1], target().lanes
    peaks = Var(constant(f32.times(lanes), -np.inf))
    for span in spans(width, unroll=4):
        peaks.value = maximum(reduce(maximum, span.fill(values[span], -np.inf), lanes), peaks.value)
    peak = reduce(maximum, peaks.value)

    # A narrow result cannot hold the powers between the passes, so they are computed twice.
    holds_powers = result.element == f32
    totals = Var(zeros(lanes))
    for span in spans(width, unroll=2):
        powers = span.fill(exp_of_negative(values[span] - peak), 0.0)
        totals.value += add_lanes(powers, lanes)
        if holds_powers:
            result[span] = powers
    scale = 1.0 / add_lanes(totals.value)
    for span in spans(width, unroll=2):
        powers = result[span] if holds_powers else exp_of_negative(values[span] - peak)
        result[span] = powers * scale


def rms_norm(batch: Batch, x: kp.Array, weight: kp.Array | None, eps: float, out: kp.Array) -> None:
    x, weight = dense_rows(batch, x), weight if weight is None else dense_rows(batch, weight)
    batch.launch(rms_norm_row, x.size // x.shape[-1], x.size * 0.25, x, weight, eps, out)


def softmax(batch: Batch, x: kp.Array, axis: int, out: kp.Array) -> None:
    x, out = dense_rows(batch, x.swapaxes(axis, -1)), out.swapaxes(axis, -1)
    result = out if axis in (-1, x.ndim - 1) else batch.temporary(out.shape, out.dtype)
    batch.launch(softmax_row, x.size // x.shape[-1], x.size * 0.6, x, result)
    if result is not out:
        copy(batch, result, out)
