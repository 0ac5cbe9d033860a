"""3 x 3 convolution as F(4 x 4, 3 x 3): 36 products for 16 results, where directly it takes 144.

The matrices are those for the points 0, 1, -1, 2, -2 and infinity (Lavin and Gray, 2015).

The transforms mix all the pixels of a tile, so NaN, an infinity or a huge value would spoil results
that do not see it. Such results are found by their size, and summed directly.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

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
    Var,
    add_lanes,
    any_lane,
    ceil_div,
    f32,
    fma,
    i64,
    is_finite,
    loop,
    minimum,
    scratch,
    spans,
    target,
    when,
    where,
    zeros,
)
from kernport_jit.runtime.batch import Batch

_OUTPUTS_AT_ONCE = 256
_SLAB_BYTES = 4 << 20  # Of transformed inputs and sums, which so stay in cache between the passes.
_FEWEST_TILES = 96  # In a slab, to repay reading the filters once more.

# A result is trusted unless it is this much smaller, in its square, than the sums that cancelled
# to give it. Ordinarily it is about 30 times smaller, and past this its NMSE could exceed 1e-8.
_MOST_CANCELLED = 2.0**15
# The sums that stand for all 36. Any pixel and any tap that could spoil a result shows in them.
_PROBES = [
    6 * row + column for row, column in product((0, 1, 3, 5), repeat=2) if {row, column} - {0, 5}
]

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


class Filters(NamedTuple):
    #: Panels whose columns are the taps and the channels, which are so many columns apart.
    packing: FloatPacking
    packed: kp.Array
    per_tap: int
    per_channel: int
    #: float32 panels for each point.
    transformed: kp.Array


class _Panels(NamedTuple):
    """`Filters`, as a kernel has them."""

    packing: FloatPacking
    packed: Array
    per_tap: Value
    per_channel: Value

    def taps(self, panel: Value, channel: Value) -> list[Value]:
        lanes, start = self.packing.lanes, self.packed.at(panel).view(self.packing.element)
        first = start + channel * self.per_channel * lanes
        return [first[Span(self.per_tap * (tap * lanes), lanes)] for tap in range(9)]


class _Tile:
    """Where a tile's results start, and the pixels that they see."""

    def __init__(self, index: Value, height: Value, width: Value) -> None:
        rest, column = divmod(index, ceil_div(width, 4))
        self.entry, row = divmod(rest, ceil_div(height, 4))
        self.top, self.left = row * 4, column * 4

    def pixels(self, x: Array, blank: Array, above: Value, beside: Value) -> Pointer:
        """The addresses of its 6 x 6 pixels. Where it hangs over the image, that of `blank`."""
        pixels = scratch(i64, 36)
        for row in loop(6):
            for column in range(6):
                y, at = self.top + row - above, self.left + column - beside
                inside = (y >= 0) & (y < x.shape[1]) & (at >= 0) & (at < x.shape[2])
                pixel = where(inside, x.at(self.entry, y, at).location, blank.data.location)
                pixels[row * 6 + column] = pixel
        return pixels


@Kernel
def transform_filters(
    panel: Value, packing: FloatPacking, w: Array, per_tap: Value, per_channel: Value, out: Array
) -> None:
    """From a packed panel to one for each point."""
    lanes, filters = packing.lanes, _Panels(packing, w, per_tap, per_channel)
    for channel in loop(out.shape[-1] // lanes):
        for point, value in enumerate(_sandwich(_FILTER, filters.taps(panel, channel))):
            out.at(point, panel)[Span(channel * lanes, lanes)] = value


@Kernel
def transform_inputs(
    task: Value,
    x: Array,
    blank: Array,
    first: Value,
    height: Value,
    width: Value,
    above: Value,
    beside: Value,
    out: Array,
) -> None:
    """One tile, for a result of this height and width."""
    pixels = _Tile(first + task, height, width).pixels(x, blank, above, beside)
    for span in spans(x.shape[3]):
        square = [Pointer.at(pixels[tap], x.data.element)[span] for tap in range(36)]
        for point, value in enumerate(_sandwich(_INPUT, square)):
            out.at(point, task)[span._replace(mask=None)] = value


@Kernel
def transform_results(
    task: Value,
    x: Array,
    blank: Array,
    first: Value,
    height: Value,
    width: Value,
    above: Value,
    beside: Value,
    sums: Array,
    packing: FloatPacking,
    w: Array,
    per_tap: Value,
    per_channel: Value,
    formula: Formula,
    *arrays: Array,
) -> None:
    """One tile. The arrays are (pixels, outputs)."""
    tile, lanes, outputs = _Tile(first + task, height, width), packing.lanes, sums.shape[2]
    pixels, filters = scratch(f32, 16 * _OUTPUTS_AT_ONCE), _Panels(packing, w, per_tap, per_channel)
    # In even shares, since a few outputs might all be small by chance.
    share = ceil_div(outputs, ceil_div(outputs, _OUTPUTS_AT_ONCE) * lanes) * lanes
    for start in loop(0, outputs, share):
        count = minimum(outputs - start, share)
        least = _transform_sums(sums, task, start, count, pixels) * (1 / _MOST_CANCELLED)
        place = (tile.entry * height + tile.top) * width + tile.left
        corner = ResultRow.at(formula, arrays, place, start)
        for row in loop(minimum(height - tile.top, 4)):
            for column in loop(minimum(width - tile.left, 4)):
                values = pixels + (row * 4 + column) * _OUTPUTS_AT_ONCE
                with when(_is_spoiled(values, count, least), rare=True):
                    seen = tile.pixels(x, blank, above, beside) + (row * 6 + column)
                    window = [
                        Pointer.at(seen[i // 3 * 6 + i % 3], x.data.element) for i in range(9)
                    ]
                    for at in loop(0, count, lanes):
                        panel = (start + at) // lanes
                        values[Span(at, lanes)] = _directly(window, x.shape[3], filters, panel)
                result = corner.below(row * width + column)
                for span in spans(count, unroll=4):
                    result.store(span, values[span])


def _transform_sums(sums: Array, tile: Value, start: Value, count: Value, out: Pointer) -> Value:
    """Write so many outputs of each of the 16 results, and give the energy of the probes."""
    lanes, energy = target().lanes, Var(zeros(target().lanes))
    for at in loop(0, count, lanes):
        square = [(sums.at(point, tile) + start)[Span(at, lanes)] for point in range(36)]
        probed = zeros(lanes)
        for point in _PROBES:
            probed = fma(square[point], square[point], probed)
        energy.value += Span.before(count, at, lanes).fill(probed, 0.0)
        for index, value in enumerate(_sandwich(_OUTPUT, square)):
            (out + index * _OUTPUTS_AT_ONCE)[Span(at, lanes)] = value
    return add_lanes(energy.value)


def _is_spoiled(values: Pointer, count: Value, least: Value) -> Value:
    """Whether a result's energy is below the least, or not finite.

    One good value clears it: what is not finite shows in the probes, or else in every output.
    """

    def suffices(energy: Value) -> Value:
        return any_lane((energy >= least) & is_finite(energy))

    first = Span.before(count, 0, target().lanes)
    spoiled = Var(~suffices(first.fill(values[first] * values[first], np.nan)))
    with when(spoiled.value, rare=True):
        total = Var(zeros(target().lanes))
        for span in spans(count):
            total.value = fma(values[span], values[span], total.value)
        spoiled.value = ~suffices(add_lanes(total.value))
    return spoiled.value


def _directly(window: Sequence[Pointer], channels: Value, filters: _Panels, panel: Value) -> Value:
    """A panel's outputs for one result, with a sum for each tap so that none waits for another."""
    totals = [Var(zeros(filters.packing.lanes)) for _ in window]
    for channel in loop(channels):
        for pixel, tap, total in zip(window, filters.taps(panel, channel), totals, strict=True):
            total.value = fma(pixel[channel], tap, total.value)
    return _combine([1] * len(totals), [total.value for total in totals])


def suits(window: kp.Window, groups: int, channels: int, pixels: Sequence[int], least: int) -> bool:
    """With few channels, or under `least` pixels in a batch, the transforms do not pay."""
    plain = (window.size, window.stride, window.dilation, groups) == ((3, 3), (1, 1), (1, 1), 1)
    return plain and channels >= 16 and min(pixels[1:]) >= 6 and math.prod(pixels) >= least


def prepare(batch: Batch, packing: FloatPacking, w: kp.Array, channels_last: bool) -> Filters:
    """From filters (outputs, bytes) of the packing's element."""
    channels = w.shape[1] // (9 * packing.element.size)
    packed = pack(batch, packing, w, 9 * channels)
    filters = batch.temporary((36, len(packed), channels * packing.lanes), np.float32)
    per_tap, per_channel = (channels, 1) if channels_last else (1, 9)
    cost = filters.size * 0.15
    batch.launch(
        transform_filters, len(packed), cost, packing, packed, per_tap, per_channel, filters
    )
    return Filters(packing, packed, per_tap, per_channel, filters.view(np.uint8))


def convolve(
    batch: Batch, x: kp.Array, filters: Filters, window: kp.Window, finish: Finish
) -> None:
    """Channels come last, and are contiguous. The result's pixels merge into one axis."""
    (entries, height, width, outputs), channels = finish.out.shape, x.shape[3]
    finish = finish.view(lambda each: each.reshape(-1, outputs))
    packing, blank = batch.isa.float_packing(f32), np.zeros(channels, x.dtype)
    tiles, (above, _), (beside, _) = entries * -(-height // 4) * -(-width // 4), *window.padding
    *panels, w = filters
    slab = even_share(tiles, max(_SLAB_BYTES // (36 * 4 * (channels + outputs)), _FEWEST_TILES))
    for first in range(0, tiles, slab):
        with batch.scope():
            count = min(slab, tiles - first)
            inputs, sums = (_planes(batch, count, each) for each in (channels, outputs))
            image = x, blank, first, height, width, above, beside
            batch.launch(transform_inputs, count, inputs.size * 0.15, *image, inputs)
            direct.multiply(batch, packing, Packed, inputs, w, panel_offsets(w), Finish(sums))
            finish.launch(batch, transform_results, count, sums.size * 0.15, *image, sums, *panels)


def _planes(batch: Batch, rows: int, width: int) -> kp.Array:
    """Rows of whole vectors, in planes that do not all share their cache sets."""
    pitch = width + -width % max(batch.isa.lanes, 16)
    planes = batch.temporary((36, rows * pitch + 16 * (rows * pitch % 32 == 0)), np.float32)
    return planes[:, : rows * pitch].reshape(36, rows, pitch)[..., :width]
