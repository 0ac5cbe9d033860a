"""Kernels that reduce an axis.

A long one is cut into chunks of a fixed size, whose results are then reduced in turn. That spreads
it over the threads and keeps sums accurate, and the result does not depend on the threads.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import kernport as kp
from kernport_jit.kernel import Kernel
from kernport_jit.kernels.elementwise import dense_rows
from kernport_jit.kernels.lines import MAX, MIN, SUM, Combine, Lines, Place, arranged
from kernport_jit.kernels.movement import gather_along
from kernport_jit.language import Array, Type, Value, f32, f64, i32, i64, sqrt
from kernport_jit.runtime.batch import Batch


class Reduction(NamedTuple):
    combine: Combine
    term: Callable[[Value], Value] = lambda x: x
    #: The reduction that finishes this one's chunks.
    then: str | None = None
    element: Type = f32


_REDUCTIONS = {
    "sum": Reduction(SUM),
    "max": Reduction(MAX),
    "min": Reduction(MIN),
    "asum": Reduction(SUM, abs, "sum"),
    # No float32's square overflows or underflows in float64.
    "nrm2": Reduction(SUM, lambda x: x.to(f64) * x.to(f64), "root", f64),
    "root": Reduction(SUM, element=f64),
}


@Kernel
def reduce_lines(
    task: Value,
    kind: type[Lines],
    name: str,
    x: Array,
    weights: Array | None,
    divisor: Value,
    out: Array,
) -> None:
    lines, reduction = kind(task, x, kind.chunk), _REDUCTIONS[name]
    values = lines.of(x)

    def term(at: Place) -> Value:
        return (
            reduction.term(values[at]) if weights is None else values[at] * lines.along(weights)(at)
        )

    total = lines.fold(reduction.combine, term, reduction.element)
    if reduction.element == f32:
        lines.store(out, lambda at: total(at) / divisor)
    else:
        lines.store(out, total if out.data.element == f64 else lambda at: sqrt(total(at)).to(f32))


@Kernel
def argmax_lines(
    task: Value, kind: type[Lines], magnitudes: bool, x: Array, peaks: Array, out: Array
) -> None:
    """Finds the largest value, and then its first place, in a chunk that is still in cache."""
    lines = kind(task, x, kind.chunk)
    elements = lines.of(x)

    def value(at: Place) -> Value:
        return abs(elements[at]) if magnitudes else elements[at]

    peak = lines.fold(MAX, value)
    place = lines.find(lambda at: (value(at) == peak(at)) | (value(at) != value(at)))
    lines.store(peaks, peak)
    lines.store(out, lambda at: place(at).to(i32).to(i64) + lines.first)


def reduce(
    batch: Batch, name: str, x: kp.Array, axis: int, weights: kp.Array | None, out: kp.Array
) -> None:
    """A sum may weigh its terms by a vector along the axis."""
    name, divisor = ("sum", float(x.shape[axis])) if name == "mean" else (name, 1.0)
    weights = dense_rows(batch, weights)
    with arranged(batch, x, axis, out) as (kind, x, out):
        while True:
            reduction, shape = _REDUCTIONS[name], _chunked(x, kind.axis, kind.chunk)
            last = shape == out.shape
            result = out if last else batch.temporary(shape, repr(reduction.element))
            tasks = kind.tasks(x, kind.chunk)
            arguments = kind, name, x, weights, divisor if last else 1.0, result
            batch.launch(reduce_lines, tasks, x.size * 0.15 + tasks * 10, *arguments)
            if last:
                break
            name, x, weights = reduction.then or name, result, None


def argmax(batch: Batch, magnitudes: bool, x: kp.Array, axis: int, out: kp.Array) -> None:
    with arranged(batch, x, axis, out) as (kind, x, out):
        shape = _chunked(x, kind.axis, kind.chunk)
        peaks, tasks = batch.temporary(shape, np.float32), kind.tasks(x, kind.chunk)
        places = out if shape == out.shape else batch.temporary(shape, np.int64)
        batch.launch(
            argmax_lines, tasks, x.size * 0.2 + tasks * 20, kind, magnitudes, x, peaks, places
        )
        if places is not out:
            axis, best = x.ndim + kind.axis, batch.temporary(out.shape, np.int64)
            argmax(batch, False, peaks, axis, best)
            gather_along(batch, places, best, axis, out)


def _chunked(x: kp.Array, axis: int, chunk: int) -> tuple[int, ...]:
    shape = list(x.shape)
    shape[axis] = -(-shape[axis] // chunk)
    return tuple(shape)
