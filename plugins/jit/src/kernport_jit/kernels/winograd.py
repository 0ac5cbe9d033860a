"""3 x 3 convolution as F(4 x 4, 3 x 3): 36 products for 16 results, where directly it takes 144.

The matrices are those for the points 0, 1, -1, 2, -2 and infinity (Lavin and Gray, 2015).
"""

import math
from collections.abc import Sequence

import numpy as np

import kernport as kp
from kernport_jit.kernel import Kernel
from kernport_jit.kernels import direct
from kernport_jit.kernels.finish import Finish
from kernport_jit.kernels.formulas import Formula, ResultRow
from kernport_jit.kernels.packing import FloatPacking
from kernport_jit.kernels.prepared import pack, panel_offsets
from kernport_jit.kernels.sources import Packed
from kernport_jit.kernels.tiles import even_share
from kernport_jit.language import (
    Array,
    Pointer,
    Span,
    Value,
    ceil_div,
    f32,
    fma,
    i64,
    loop,
    minimum,
    scratch,
    spans,
    target,
    where,
)
from kernport_jit.runtime.batch import Batch

_OUTPUTS_AT_ONCE = 256
_SLAB_BYTES = 4 << 20  # Of transformed inputs and sums, which so stay in cache between the passes.
_FEWEST_TILES = 96  # In a slab, to repay reading the filters once more.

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
def transform_filters(
    panel: Value, packing: FloatPacking, w: Array, per_tap: Value, per_channel: Value, out: Array
) -> None:
    """From a packed panel, whose columns are taps and channels in any order, to one a point."""
    lanes, filters = packing.lanes, w.at(panel).view(packing.element)
    for channel in loop(out.shape[-1] // lanes):
        first = filters + channel * per_channel * lanes
        taps = [first[Span(per_tap * (tap * lanes), lanes)] for tap in range(9)]
        for point, value in enumerate(_sandwich(_FILTER, taps)):
            out.at(point, panel)[Span(channel * lanes, lanes)] = value


@Kernel
def transform_inputs(
    task: Value,
    x: Array,
    blank: Array,
    first: Value,
    down: Value,
    across: Value,
    above: Value,
    beside: Value,
    out: Array,
) -> None:
    """One tile. Where it hangs over the image, it reads `blank`."""
    entry, top, left = _corner(first + task, down, across)
    pixels = scratch(i64, 36)
    for row in loop(6):
        for column in range(6):
            y, at = top + row - above, left + column - beside
            inside = (y >= 0) & (y < x.shape[1]) & (at >= 0) & (at < x.shape[2])
            pixel = where(inside, x.at(entry, y, at).location, blank.data.location)
            pixels[row * 6 + column] = pixel
    for span in spans(x.shape[3]):
        square = [Pointer.at(pixels[tap], x.data.element)[span] for tap in range(36)]
        for point, value in enumerate(_sandwich(_INPUT, square)):
            out.at(point, task)[span._replace(mask=None)] = value


@Kernel
def transform_results(
    task: Value,
    x: Array,
    first: Value,
    height: Value,
    width: Value,
    formula: Formula,
    *arrays: Array,
) -> None:
    """One tile. The arrays are (pixels, outputs)."""
    entry, top, left = _corner(first + task, ceil_div(height, 4), ceil_div(width, 4))
    pixels = scratch(f32, 16 * _OUTPUTS_AT_ONCE)
    for start in loop(0, x.shape[2], _OUTPUTS_AT_ONCE):
        count = minimum(x.shape[2] - start, _OUTPUTS_AT_ONCE)
        for at in loop(0, count, target().lanes):
            span = Span(at, target().lanes)
            square = [(x.at(point, task) + start)[span] for point in range(36)]
            for index, value in enumerate(_sandwich(_OUTPUT, square)):
                (pixels + index * _OUTPUTS_AT_ONCE)[span] = value
        corner = ResultRow.at(formula, arrays, (entry * height + top) * width + left, start)
        for row in loop(minimum(height - top, 4)):
            for column in loop(minimum(width - left, 4)):
                result = corner.below(row * width + column)
                for span in spans(count, unroll=4):
                    result.store(span, (pixels + (row * 4 + column) * _OUTPUTS_AT_ONCE)[span])


def _corner(tile: Value, down: Value, across: Value) -> tuple[Value, Value, Value]:
    rest, column = divmod(tile, across)
    entry, row = divmod(rest, down)
    return entry, row * 4, column * 4


def suits(window: kp.Window, groups: int, channels: int, pixels: Sequence[int], least: int) -> bool:
    """With few channels, or under `least` pixels in a batch, the transforms do not pay."""
    plain = (window.size, window.stride, window.dilation, groups) == ((3, 3), (1, 1), (1, 1), 1)
    return plain and channels >= 16 and min(pixels[1:]) >= 6 and math.prod(pixels) >= least


def prepare(batch: Batch, packing: FloatPacking, w: kp.Array, channels_last: bool) -> kp.Array:
    """Filters (outputs, bytes), of the packing's element, as float32 panels for each point."""
    channels = w.shape[1] // (9 * packing.element.size)
    packed = pack(batch, packing, w, 9 * channels)
    filters = batch.temporary((36, len(packed), channels * packing.lanes), np.float32)
    steps = (channels, 1) if channels_last else (1, 9)
    cost = filters.size * 0.15
    batch.launch(transform_filters, len(packed), cost, packing, packed, *steps, filters)
    return filters.view(np.uint8)


def convolve(
    batch: Batch, x: kp.Array, filters: kp.Array, window: kp.Window, finish: Finish
) -> None:
    """Channels come last, and are contiguous. The result's pixels merge into one axis."""
    (entries, height, width, outputs), channels = finish.out.shape, x.shape[3]
    finish = finish.view(lambda each: each.reshape(-1, outputs))
    packing, blank = batch.isa.float_packing(f32), np.zeros(channels, x.dtype)
    down, across = -(-height // 4), -(-width // 4)
    tiles, (above, _), (beside, _) = entries * down * across, *window.padding
    slab = even_share(tiles, max(_SLAB_BYTES // (36 * 4 * (channels + outputs)), _FEWEST_TILES))
    for first in range(0, tiles, slab):
        with batch.scope():
            count = min(slab, tiles - first)
            inputs, sums = (_planes(batch, count, each) for each in (channels, outputs))
            arguments = x, blank, first, down, across, above, beside, inputs
            batch.launch(transform_inputs, count, inputs.size * 0.15, *arguments)
            offsets = panel_offsets(filters)
            direct.multiply(batch, packing, Packed, inputs, filters, offsets, Finish(sums))
            finish.launch(
                batch, transform_results, count, sums.size * 0.15, sums, first, height, width
            )


def _planes(batch: Batch, rows: int, width: int) -> kp.Array:
    """Rows of whole vectors, in planes that do not all share their cache sets."""
    pitch = width + -width % max(batch.isa.lanes, 16)
    planes = batch.temporary((36, rows * pitch + 16 * (rows * pitch % 32 == 0)), np.float32)
    return planes[:, : rows * pitch].reshape(36, rows, pitch)[..., :width]
