"""Images padded and split by stride, so that a window's every tap reads one contiguous run.

Phase (i, j) holds the pixels whose padded row and column leave i and j when divided by the stride.
A tap is then a fixed offset from the flat position `y * width + x` of the result. Positions past
the result's own width are computed too, and thrown away.
"""

from typing import NamedTuple

import numpy as np

import kernport as kp
from kernport_jit.kernel import Kernel
from kernport_jit.kernels.elementwise import dense_rows
from kernport_jit.language import (
    Array,
    Span,
    Value,
    as_value,
    f32,
    loop,
    maximum,
    minimum,
    scratch,
    spans,
    target,
    when,
)
from kernport_jit.runtime.batch import Batch

MAX_STRIDE = 64

_LINE = 4096


@Kernel
def split_plane(
    plane: Value,
    known_stride: tuple[int] | None,
    x: Array,
    top: Value,
    left: Value,
    height: Value,
    width: Value,
    filler: Value,
    out: Array,
) -> None:
    """Stores are whole vectors: each runs over into the next row, or the slack after the last."""
    lanes, down, across = target().lanes, out.shape[-3], out.shape[-2]
    image, phases = x.row(plane, inner=2), out.row(plane, inner=3)
    line, piece = (
        scratch(f32, _LINE + (MAX_STRIDE + 1) * lanes),
        as_value(_LINE) // across // lanes * lanes,
    )
    for row in loop(height * down):
        for first in loop(0, width, piece):
            count, start = minimum(width - first, piece), first * across - left
            for index in loop(0, (count + lanes) * across, lanes):
                line[Span(index, lanes)] = filler
            with when((row >= top) & (row - top < x.shape[-2])):
                begin = maximum(start, 0)
                pixels = image.after((row - top) * x.strides[-2]) + begin
                for span in spans(minimum(x.shape[-1], start + count * across) - begin):
                    (line + (begin - start + span.start)).store(span.fill(pixels[span], filler))
            result = phases.after(row % down * out.strides[-3]) + (row // down * width + first)
            for index in loop(0, count, lanes):
                if known_stride:
                    (step,) = known_stride
                    values = line[Span(index * step, lanes * step)]
                    for phase in range(step):
                        (result + index).after(phase * out.strides[-2]).store(values[phase::step])
                else:
                    for which in loop(across):
                        values = (line + which).every(across * f32.size)[Span(index, lanes)]
                        (result + index).after(which * out.strides[-2]).store(values)


class Phases(NamedTuple):
    #: (batch, channels, stride down, stride across, flat positions and slack)
    array: kp.Array
    width: int
    #: In bytes, from the start of a channel.
    taps: kp.Array


def split(
    batch: Batch, x: kp.Array, window: kp.Window, shape: tuple[int, ...], filler: float
) -> Phases:
    """For a result whose last axes have this shape. Beyond the image, all is `filler`."""
    (down, across), ((top, _), (left, _)) = window.stride, window.padding
    height, width = (
        count + (reach - 1) // stride
        for count, reach, stride in zip(shape[-2:], window.reach, window.stride, strict=True)
    )
    size = height * width + 2 * batch.isa.lanes
    array = batch.temporary((*x.shape[:2], down, across, size + -size % 16), np.float32)
    known = (across,) if across in (1, 2, 4) else None
    arguments = known, dense_rows(batch, x), top, left, height, width, filler, array
    batch.launch(split_plane, x.shape[0] * x.shape[1], array.size * 0.3, *arguments)

    rows, columns = np.indices(window.size).reshape(2, -1) * np.reshape(window.dilation, (2, 1))
    taps = rows % down * array.strides[2] + columns % across * array.strides[3]
    return Phases(array, width, taps + (rows // down * width + columns // across) * f32.size)
