"""Kernels that rescale along an axis."""

from typing import Any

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
    fma,
    largest,
    sqrt,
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
    eps: Value,
    out: Array,
) -> None:
    lines = kind(task, x)
    values, result, share = lines.of(x), lines.of(out), 1.0 / lines.count.to(f32)
    centred: Term = values.__getitem__
    if norm == "layer":
        total = lines.fold(SUM, centred)
        mean = lines.derive(lambda at: total(at) / lines.count.to(f32))
        centred = lambda at: values[at] - mean(at)  # noqa: E731
    squares = lines.fold(SUM, lambda at: centred(at) * centred(at))
    if norm == "l2":
        scale = lines.derive(lambda at: 1.0 / largest(sqrt(squares(at)), eps))
    else:
        scale = lines.derive(lambda at: 1.0 / sqrt(fma(squares(at), share, eps)))
    for at in lines.places():
        normed = centred(at) * scale(at)
        normed = normed if weight is None else normed * lines.along(weight)(at)
        result[at] = normed if bias is None else normed + lines.along(bias)(at)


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
    vectors = dense_rows(batch, weight), dense_rows(batch, bias)
    with arranged(batch, x, axis, out) as (kind, x, out):
        tasks, cost = kind.tasks(x), _cost(kind, x, 0.25)
        batch.launch(norm_lines, tasks, cost, kind, norm, x, *vectors, eps, out)


def _cost(kind: type[Lines], x: Any, each: float) -> float:
    return float(x.size * each + kind.tasks(x) * 20)
