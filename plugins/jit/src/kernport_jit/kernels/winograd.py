"""3 x 3 convolution as F(4 x 4, 3 x 3): 36 products for 16 results, where directly it takes 144.

The matrices are those for the points 0, 1, -1, 2, -2 and infinity (Lavin and Gray, 2015).
"""

from collections.abc import Sequence

import numpy as np

import kernport as kp
from kernport_jit.kernel import Kernel
from kernport_jit.kernels import phases
from kernport_jit.kernels.finish import Finish
from kernport_jit.kernels.formulas import Formula, ResultRow
from kernport_jit.kernels.linear import multiply
from kernport_jit.language import (
    Array,
    Span,
    Value,
    concatenate,
    f32,
    fma,
    loop,
    minimum,
    scratch,
    spans,
    target,
    transpose,
)
from kernport_jit.runtime.batch import Batch

_POINTS = 0, 1, -1, 2, -2
_FILTER = [
    *(
        [p**n / float(np.prod([p - q for q in _POINTS if q != p])) for n in range(3)]
        for p in _POINTS
    ),
    [0, 0, 1],
]
# Each row is the polynomial that is zero at all the other points.
_INPUT = [
    *([*np.poly([q for q in _POINTS if q != p])[::-1].tolist(), 0] for p in _POINTS),
    np.poly(_POINTS)[::-1].tolist(),
]
_OUTPUT = [[*(p**n for p in _POINTS), n == 3] for n in range(4)]


def _sandwich(matrix: Sequence[Sequence[float]], square: list[Value]) -> list[Value]:
    """matrix @ square @ matrix.T, on squares in row-major order."""
    size = len(matrix[0])
    for _ in range(2):
        lines = [square[start : start + size] for start in range(0, len(square), size)]
        square = [_combine(row, line) for row in matrix for line in lines]
    return square


def _combine(factors: Sequence[float], values: Sequence[Value]) -> Value:
    terms = [(float(factor), x) for factor, x in zip(factors, values, strict=True) if factor]
    (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, x in rest:
        total = total + x if factor == 1 else total - x if factor == -1 else fma(x, factor, total)
    return total


@Kernel
def transform_filters(output: Value, weight: Array, out: Array) -> None:
    """The lanes run across channels."""
    for span in spans(weight.shape[1]):
        taps = [
            weight.at(output, 0, *tap).every(weight.strides[1])[span] for tap in np.ndindex(3, 3)
        ]
        for point, value in enumerate(_sandwich(_FILTER, taps)):
            (out.at(point, output) + span.start).store(value)


@Kernel
def transform_inputs(plane: Value, x: Array, taps: Array, out: Array) -> None:
    """The lanes run across tiles, which in phases of stride 4 are neighbours."""
    entry, channel = divmod(plane, x.shape[1])
    for start in loop(0, out.shape[3], target().lanes):
        span = Span(start, target().lanes)
        square = [x.at(entry, channel).after(taps.data[tap])[span] for tap in range(36)]
        for point, value in enumerate(_sandwich(_INPUT, square)):
            out.at(entry, point, channel)[span] = value


@Kernel
def transform_results(
    plane: Value, x: Array, pitch: Value, formula: Formula, *arrays: Array
) -> None:
    (entry, output), lanes = divmod(plane, x.shape[2]), target().lanes
    height, width, rows = arrays[-1].shape[-2], arrays[-1].shape[-1], scratch(f32, 16 * lanes)
    for top in loop(0, height, 4):
        for left in loop(0, width, 4 * lanes):
            span = Span(top // 4 * pitch + left // 4, lanes)
            square = _sandwich(_OUTPUT, [x.at(entry, point, output)[span] for point in range(36)])
            for at in range(0, 16, 4):
                (rows + at * lanes).store(concatenate(transpose(square[at : at + 4])))
            for row in loop(minimum(height - top, 4)):
                result = ResultRow.at(formula, arrays, plane * height + top + row, left)
                for part in spans(minimum(width - left, 4 * lanes)):
                    result.store(part, (rows + row * (4 * lanes))[part])


def suits(window: kp.Window, groups: int, weight: kp.Array, out: kp.Array) -> bool:
    """With few channels or few tiles, the transforms cost more than they save."""
    plain = (window.size, window.stride, window.dilation, groups) == ((3, 3), (1, 1), (1, 1), 1)
    return (
        plain and min(weight.shape[:2]) >= 16 and min(out.shape[2:]) >= 8 and out[0, 0].size >= 400
    )


def prepare(batch: Batch, weight: kp.Array) -> kp.Array:
    outputs, channels = weight.shape[:2]
    filters = _padded(batch, (36, outputs, channels))
    batch.launch(transform_filters, outputs, weight.size * 1.5, weight, filters)
    return filters


def convolve(
    batch: Batch, x: kp.Array, filters: kp.Array, window: kp.Window, finish: Finish
) -> None:
    entries, outputs, height, width = finish.out.shape
    down, across = -(-height // 4), -(-width // 4)
    tiling = window._replace(size=(6, 6), stride=(4, 4))
    planes, pitch, taps = phases.split(batch, x, tiling, (down, across), 0.0)
    tiles = (down - 1) * pitch + across
    inputs, sums = (_padded(batch, (entries, 36, count, tiles)) for count in (x.shape[1], outputs))
    batch.launch(transform_inputs, entries * x.shape[1], inputs.size * 0.4, planes, taps, inputs)
    multiply(batch, filters, inputs.mT, Finish(sums))
    finish.launch(batch, transform_results, entries * outputs, sums.size * 0.5, sums, pitch)


def _padded(batch: Batch, shape: tuple[int, ...]) -> kp.Array:
    """Rows with room for a vector to run over, in planes that do not all share their cache sets."""
    *stack, rows, width = shape
    pitch = width + batch.isa.lanes + -(width + batch.isa.lanes) % 16 | 16
    return batch.temporary((*stack, rows | 1, pitch), np.float32)[..., :rows, :width]
