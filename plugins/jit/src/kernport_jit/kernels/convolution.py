"""Convolution and pooling over images split into phases. No patch is ever stored whole."""

import math
from collections.abc import Iterator

import numpy as np

import kernport as kp
from kernport_jit.kernel import Kernel
from kernport_jit.kernels import direct, linear, phases, winograd
from kernport_jit.kernels.elementwise import contiguous, copy
from kernport_jit.kernels.finish import Finish
from kernport_jit.kernels.formulas import Formula, ResultRow
from kernport_jit.kernels.sources import AlongOutputs
from kernport_jit.kernels.tiles import type_of_sum
from kernport_jit.language import Array, Type, Value, Var, constant, f32, fma, largest, loop, spans
from kernport_jit.language.types import type_of
from kernport_jit.runtime.batch import Batch

_PIXELS_AT_ONCE = 1 << 19  # Bounds the temporaries, and keeps them in cache between the passes.
_WINOGRAD_PIXELS = 400  # To repay transforming the filters, which every call does anew.


@Kernel
def slide_plane(
    plane: Value,
    kind: str,
    number: Type,
    x: Array,
    taps: Array,
    pitch: Value,
    weights: Array | None,
    formula: Formula,
    *arrays: Array,
) -> None:
    """The largest, the sum or the weighted sum of each window of one channel."""
    image, height = x.row(plane, inner=3), arrays[-1].shape[-2]
    for row in loop(height):
        result = ResultRow.at(formula, arrays, plane * height + row, 0)
        for span in spans(arrays[-1].shape[-1], unroll=4):
            total = Var(constant(number.times(span.lanes), -np.inf if kind == "max" else 0.0))
            for tap in loop(taps.shape[0]):
                pixels = (image + row * pitch).after(taps.data[tap])[span._replace(mask=None)]
                pixels = pixels.to(number)
                if weights is not None:
                    weight = weights.at(plane % x.shape[1])[tap].to(number)
                    total.value = fma(pixels, weight, total.value)
                else:
                    total.value = (
                        largest(pixels, total.value) if kind == "max" else total.value + pixels
                    )
            result.store(span, total.value)


def conv2d(
    batch: Batch, x: kp.Array, weight: kp.Array, window: kp.Window, groups: int, finish: Finish
) -> None:
    filters = contiguous(batch, weight).reshape(len(weight), -1)
    if winograd.suits(
        window, groups, min(weight.shape[:2]), finish.out[:, 0].shape, _WINOGRAD_PIXELS
    ):
        _by_winograd(batch, x, filters, window, finish)
        return
    for images, part in _slabs(batch, x, finish):
        if groups == x.shape[1] == len(weight):
            _slide(batch, "sum", images, window, filters, part)
        else:
            _by_product(
                batch, images, filters.reshape(groups, len(weight) // groups, -1), window, part
            )


def pool2d(batch: Batch, kind: str, x: kp.Array, window: kp.Window, out: kp.Array) -> None:
    finish = Finish(out)
    if kind == "mean":
        finish = finish.scale(1 / math.prod(window.size))
    elif kind == "mean_inside":
        finish = finish.scale(
            np.float32(1 / np.outer(*(_inside(x, window, out, axis) for axis in (0, 1))))
        )
    for images, part in _slabs(batch, x, finish):
        _slide(batch, "max" if kind == "max" else "sum", images, window, None, part)


def _inside(x: kp.Array, window: kp.Window, out: kp.Array, axis: int) -> kp.Array:
    """At each position along an axis, how much of the window is not padding."""
    starts = np.arange(out.shape[2 + axis]) * window.stride[axis] - window.padding[axis][0]
    return np.minimum(starts + window.size[axis], x.shape[2 + axis]) - np.maximum(starts, 0)


def _slabs(batch: Batch, x: kp.Array, finish: Finish) -> Iterator[tuple[kp.Array, Finish]]:
    step = max(1, _PIXELS_AT_ONCE // max(x[0].size, finish.out[0].size))
    for entries in (slice(start, start + step) for start in range(0, len(x), step)):
        with batch.scope():
            yield x[entries], finish.view(lambda each: each[entries])  # noqa: B023


def _slide(
    batch: Batch,
    kind: str,
    x: kp.Array,
    window: kp.Window,
    filters: kp.Array | None,
    finish: Finish,
) -> None:
    planes, pitch, taps = phases.split(
        batch, x, window, finish.out.shape, -np.inf if kind == "max" else 0.0
    )
    tasks, cost = x.shape[0] * x.shape[1], finish.out.size * (len(taps) + 4) * 0.06
    number = f32 if kind == "max" else type_of_sum(len(taps))
    finish.launch(batch, slide_plane, tasks, cost, kind, number, planes, taps, pitch, filters)


def _by_winograd(
    batch: Batch, x: kp.Array, filters: kp.Array, window: kp.Window, finish: Finish
) -> None:
    """By way of the layout with the channels last."""
    packing = batch.isa.float_packing(type_of(filters.dtype))
    prepared = winograd.prepare(batch, packing, filters.view(np.uint8), channels_last=False)
    for images, part in _slabs(batch, x, finish):
        images, part = np.moveaxis(images, 1, 3), part.view(lambda each: np.moveaxis(each, 1, 3))
        pixels, results = (batch.temporary(each.shape, each.dtype) for each in (images, part.out))
        copy(batch, images, pixels)
        winograd.convolve(batch, pixels, prepared, window, part._replace(out=results))
        copy(batch, results, part.out)


def _by_product(
    batch: Batch, x: kp.Array, filters: kp.Array, window: kp.Window, finish: Finish
) -> None:
    """The filters are the rows of a product, and the pixels at each tap are its weights."""
    (entries, _, height, width), (groups, outputs, _) = finish.out.shape, filters.shape
    if window == kp.Window.of(1, 1, 1, 0) and x.flags.c_contiguous:
        pixels = x.reshape(entries, groups, -1, height * width)
        flat = finish.view(lambda each: each.reshape(entries, groups, outputs, -1))
        linear.multiply(batch, filters, pixels.mT, flat)
        return
    planes, pitch, taps = phases.split(batch, x, window, finish.out.shape, 0.0)
    channels, count = x.shape[1] // groups, (height - 1) * pitch + width
    offsets = (np.arange(channels)[:, None] * planes.strides[1] + taps).ravel()
    pixels = planes.reshape(entries, groups, -1, 1)[:, :, :count]
    sums = batch.temporary((entries, groups, outputs, height * pitch), np.float32)
    packing, flat = batch.isa.float_packing(f32), Finish(sums[..., :count])
    direct.multiply(batch, packing, AlongOutputs, filters, pixels, offsets, flat)
    finish.apply(batch, sums.reshape(entries, -1, height, pitch)[..., :width])
