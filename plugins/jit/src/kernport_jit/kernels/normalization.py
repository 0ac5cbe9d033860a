"""Kernels that rescale along an axis."""

from typing import Any

import numpy as np

import kernport as kp
from kernport_jit.kernel import Kernel
from kernport_jit.kernels.elementwise import dense_rows
from kernport_jit.kernels.lines import PEAK, SUM, Lines, Place, Term, arranged
from kernport_jit.language import (
    Array,
    Value,
    as_value,
    exp_of_negative,
    f32,
    f64,
    fma,
    largest,
    sqrt,
    when,
    where,
)
from kernport_jit.language.functions import log
from kernport_jit.runtime.batch import Batch


@Kernel
def softmax_lines(task: Value, kind: type[Lines], logarithm: bool, x: Array, out: Array) -> None:
    lines = kind(task, x)
    values, result = lines.of(x), lines.of(out)
    peak = lines.fold(PEAK, values.__getitem__)
    # A narrow result cannot hold the powers between the passes, so they are computed twice.
    holds_powers = out.data.element == f32 and not logarithm

    def power(at: Place) -> Value:
        value = exp_of_negative(values[at] - peak(at))
        if holds_powers:
            result[at] = value
        return value

    if logarithm:  # Leaving one peak's power out of the sum keeps the digits of a likely class.
        rest = lines.fold(SUM, lambda at: where(values[at] - peak(at) == 0.0, 0.0, power(at)))
        peaks = lines.fold(SUM, lambda at: where(values[at] - peak(at) == 0.0, as_value(1.0), 0.0))
        last = lines.derive(lambda at: _log1p(rest(at) + (peaks(at) - 1.0)))
    else:
        total = lines.fold(SUM, power)
        last = lines.derive(lambda at: 1.0 / total(at))
    for at in lines.places():
        if logarithm:
            result[at] = values[at] - peak(at) - last(at)
        else:
            result[at] = (result[at] if holds_powers else power(at)) * last(at)


def _log1p(x: Value) -> Value:
    rounded = x + 1.0
    return log(rounded) + (x - (rounded - 1.0)) / rounded


@Kernel
def norm_lines(
    task: Value,
    kind: type[Lines],
    norm: str,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    eps_bits: Value,
    out: Array,
) -> None:
    """Lines that float32 cannot be trusted with are done again in float64."""
    lines = kind(task, x)
    values, result, eps = lines.of(x), lines.of(out), eps_bits.view(f64)

    def finished(normed: Value, at: Place) -> Value:
        normed = normed if weight is None else normed * lines.along(weight)(at)
        return normed if bias is None else normed + lines.along(bias)(at)

    normed, doubtful = _normed(lines, norm, values.__getitem__, eps.to(f32))
    for at in lines.places():
        result[at] = finished(normed(at), at)
    with when(lines.any(doubtful), rare=True):
        normed, _ = _normed(lines, norm, lambda at: values[at].to(f64), eps)
        for at in lines.places():
            result[at] = where(doubtful(at), finished(normed(at).to(f32), at), result[at])


def _normed(lines: Lines, norm: str, value: Term, eps: Value) -> tuple[Term, Term]:
    """The result in the type of `eps`, and whether float32 would lose digits of it.

    It would where squares overflow or underflow, or where the mean's rounding shows in the spread.
    """
    count, centred = lines.count.to(eps.type), value
    if norm == "layer":
        total = lines.fold(SUM, value, eps.type)
        mean = lines.derive(lambda at: total(at) / count)
        centred = lambda at: value(at) - mean(at)  # noqa: E731
    squares, share = lines.fold(SUM, lambda at: centred(at) * centred(at), eps.type), 1.0 / count
    if norm == "l2":
        scale = lines.derive(lambda at: 1.0 / largest(sqrt(squares(at)), eps))
    else:
        scale = lines.derive(lambda at: 1.0 / sqrt(fma(squares(at), share, eps)))

    def doubtful(at: Place) -> Value:
        sound = (scale(at) > 0.0) & (scale(at) < 2.0**50)
        return ~(sound & (abs(mean(at)) * scale(at) < 8.0) if norm == "layer" else sound)

    return lambda at: centred(at) * scale(at), doubtful


def softmax(batch: Batch, logarithm: bool, x: kp.Array, axis: int, out: kp.Array) -> None:
    with arranged(batch, x, axis, out) as (kind, x, out):
        batch.launch(softmax_lines, kind.tasks(x), _cost(kind, x, 0.6), kind, logarithm, x, out)


def normalize(
    batch: Batch,
    norm: str,
    x: kp.Array,
    weight: kp.Array | None,
    bias: kp.Array | None,
    eps: float,
    axis: int,
    out: kp.Array,
) -> None:
    eps_bits = np.float64(eps).view(np.int64)  # A float would arrive as float32.
    vectors = dense_rows(batch, weight), dense_rows(batch, bias)
    with arranged(batch, x, axis, out) as (kind, x, out):
        tasks, cost = kind.tasks(x), _cost(kind, x, 0.25)
        batch.launch(norm_lines, tasks, cost, kind, norm, x, *vectors, eps_bits, out)


def _cost(kind: type[Lines], x: Any, each: float) -> float:
    return float(x.size * each + kind.tasks(x) * 20)
