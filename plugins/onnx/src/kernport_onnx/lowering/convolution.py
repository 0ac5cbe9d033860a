"""Convolutions over any number of axes, and the operators that move blocks of pixels."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

import kernport as kp
from kernport import Array
from kernport.dtypes import FLOAT32, widened
from kernport_graph import arange
from kernport_onnx.lowering.arrays import along, as_type, constant, full, on_axis, padded, stack
from kernport_onnx.lowering.quantization import integer_matmul, quantized
from kernport_onnx.lowering.registry import lowers
from kernport_onnx.lowering.sampling import sample
from kernport_onnx.lowering.windows import (
    Axis,
    Sizes,
    axes_of,
    fitted,
    in_two_axes,
    spaced,
    taps,
)


def _convolve(x: Array, weight: Array, bias: Any, axes: Sequence[Axis], groups: int) -> Array:
    if len(axes) > 2:  # The first axis's window joins the channels, and its positions the batch.
        planes = stack([each.swapaxes(1, 2) for each in taps(x, 2, axes[0], 0)], 3)
        batch, positions, channels, depth, *rest = planes.shape
        planes = planes.reshape(batch * positions, channels * depth, *rest)
        filters = weight.reshape(weight.shape[0], weight.shape[1] * depth, *weight.shape[3:])
        y = _convolve(planes, filters, bias, axes[1:], groups)
        return y.reshape(batch, positions, *y.shape[1:]).swapaxes(1, 2)
    filters = weight if weight.ndim == 4 else weight[:, :, None]

    def function(images: Array, _: Any, stride: Any, dilation: Any, padding: Any) -> Array:
        return kp.conv2d(images, filters, bias, stride, padding, dilation, groups)

    return in_two_axes(function, x, axes)


def _axes(
    weight: Array,
    *,
    dilations: Sizes = None,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> list[Axis]:
    size = [*map(int, weight.shape[2:])]
    if kernel_shape and kernel_shape != size:
        raise kp.ShapeError(f"its kernel_shape is {kernel_shape}, but its filters are {size}")
    return axes_of(size, strides, dilations, pads)


#: The attributes that `_axes` takes.
_WINDOW = "dilations kernel_shape pads strides"


@lowers("Conv", attributes=_WINDOW)
def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    **window: Sizes,
) -> Array:
    return _convolve(x, weight, bias, fitted(_axes(weight, **window), x, auto_pad), group)


@lowers("ConvTranspose", attributes=_WINDOW)
def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    **window: Sizes,
) -> Array:
    """A convolution by the mirrored filters, of the input with zeros between its pixels."""
    axes = _axes(weight, **window)
    channels, outputs, *size = weight.shape
    weight = weight.reshape(group, channels // group, outputs, *size).swapaxes(1, 2)
    weight = weight.reshape(group * outputs, channels // group, *size)
    for at, (axis, extra) in enumerate(
        zip(axes, output_padding or [0] * len(axes), strict=True), 2
    ):
        if output_shape or auto_pad.startswith("SAME"):
            growth = output_shape[at - x.ndim] - x.shape[at] * axis.stride if output_shape else 0
            total = int(axis.reach + extra - axis.stride - growth)
            axis = axis.sharing(total, auto_pad) if total > 0 else axis._replace(padding=(0, total))
        before = axis.reach - 1 - axis.padding[0]
        after = axis.reach - axis.padding[1] - axis.stride + extra
        x, padding = spaced(x, at, axis.stride), (before, after)
        if min(padding) < 0:  # A convolution cannot crop.
            x, padding = padded(x, at, *padding, constant(0, x.dtype)), (0, 0)
        axes[at - 2] = axis._replace(stride=1, padding=padding)
        weight = along(weight, at, slice(None, None, -1))
    return _convolve(x, weight, bias, axes, group)


@lowers("ConvInteger", attributes=_WINDOW)
def integer_conv(
    x: Array,
    weight: Array,
    x_zero: Array | None = None,
    weight_zero: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    **window: Sizes,
) -> Array:
    """By im2col and an integer product, since float32 would round the sums."""
    axes = fitted(_axes(weight, **window), x, auto_pad)
    _check_groups(x, weight, group)
    x_zero = constant(0, x.dtype) if x_zero is None else x_zero.reshape(())
    patches = x.transpose(0, *range(2, x.ndim), 1)
    for at, axis in enumerate(axes, 1):
        patches = stack(taps(patches, at, axis, x_zero), -1)
    pixels, outputs = patches.shape[: x.ndim - 1], weight.shape[0]
    inner = math.prod(weight.shape[1:])
    rows = patches.reshape(math.prod(pixels), group, inner).swapaxes(0, 1)
    filters = weight.reshape(group, outputs // group, inner).swapaxes(1, 2)
    if weight_zero is not None:
        weight_zero = weight_zero.reshape((group, 1, -1) if weight_zero.size > 1 else ())
    if group == 1:  # A plain matrix of filters is packed.
        rows, filters = rows[0], filters[0]
    y = integer_matmul(rows, filters, x_zero, weight_zero)
    y = y.reshape(group, math.prod(pixels), outputs // group).swapaxes(0, 1)
    return y.reshape(*pixels, outputs).transpose(0, x.ndim - 1, *range(1, x.ndim - 1))


@lowers("QLinearConv", attributes=f"{_WINDOW} auto_pad group")
def quantized_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    weight: Array,
    weight_scale: Array,
    weight_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array | None = None,
    **options: Any,
) -> Array:
    sums = integer_conv(x, weight, x_zero, weight_zero, **options)
    if bias is not None:
        sums = kp.add(sums, on_axis(bias, 1, x.ndim))
    factor = kp.divide(kp.multiply(x_scale, on_axis(weight_scale, 1, x.ndim)), y_scale)
    steps = kp.multiply(kp.cast(sums, FLOAT32), factor)
    return quantized(steps, constant(1, FLOAT32), y_zero.reshape(()), y_zero.dtype)


@lowers("DeformConv", attributes=_WINDOW)
def deformable_conv(
    x: Array,
    weight: Array,
    offsets: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **window: Sizes,
) -> Array:
    """Each tap is sampled where its offset moves it to, and a product by the filters follows."""
    axes = fitted(_axes(weight, **window), x, "NOTSET")
    size, dtype = [axis.size for axis in axes], widened(x.dtype)
    _check_groups(x, weight, group)
    batch, channels, *lengths = x.shape
    count, outputs = len(axes), weight.shape[0]
    if 0 in offsets.shape[2:]:
        return full((batch, outputs, *offsets.shape[2:]), 0, x.dtype)
    pixels = [axis.positions(n) for axis, n in zip(axes, lengths, strict=True)]
    if offsets.shape != (shape := (batch, offset_group * math.prod(size) * count, *pixels)):
        raise kp.ShapeError(f"its offsets must have the shape {[*map(int, shape)]}")
    offsets = offsets.reshape(batch * offset_group, *size, count, *pixels)
    places = []
    for at, axis in enumerate(axes):
        within = constant(np.arange(axis.size) * axis.dilation - axis.padding[0], dtype)
        starts = arange(0, pixels[at] * axis.stride, axis.stride, dtype)
        regular = kp.add(on_axis(within, at, 2 * count), on_axis(starts, at, count))
        places.append(kp.add(regular, along(offsets, 1 + count, at)))
    patches = sample(x.reshape(batch * offset_group, channels // offset_group, *lengths), places)
    if mask is not None:
        patches = kp.multiply(patches, mask.reshape(batch * offset_group, 1, *size, *pixels))
    inner = math.prod(weight.shape[1:])
    filters = as_type(weight, dtype).reshape(group, outputs // group, inner)
    y = kp.gemm(filters, patches.reshape(batch, group, inner, math.prod(pixels)))
    y = y.reshape(batch, outputs, *pixels)
    return as_type(y if bias is None else kp.add(y, on_axis(bias, 1, x.ndim)), x.dtype)


def _check_groups(x: Array, weight: Array, groups: int) -> None:
    if groups < 1 or weight.shape[0] % groups or weight.shape[1] * groups != x.shape[1]:
        raise kp.ShapeError(f"x {x.shape} and weight {weight.shape} do not make {groups} groups")


@lowers("Col2Im", static="image_shape block_shape")
def columns_to_image(
    x: Array,
    image_shape: list[int],
    block_shape: list[int],
    *,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Array:
    """Overlap-add, one axis after another."""
    size = [*map(int, block_shape)]
    axes = axes_of(size, strides, dilations, pads)
    pixels = [axis.positions(n) for axis, n in zip(axes, image_shape, strict=True)]
    y = x.reshape(x.shape[0], x.shape[1] // math.prod(size), *size, *pixels)
    y = as_type(y, widened(x.dtype))
    for axis, length, count in zip(axes, image_shape, pixels, strict=True):
        at, parts = 1 + len(axes), []
        for tap in range(axis.size):
            before = tap * axis.dilation - axis.padding[0]
            after = length - before - count * axis.stride
            part = spaced(along(y, 2, tap), at, axis.stride)
            parts.append(padded(part, at, before, after, constant(0, y.dtype)))
        y = reduce(kp.add, parts)
    return as_type(y, x.dtype)


@lowers("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = x.shape
    height, width = height // blocksize, width // blocksize
    x = x.reshape(batch, channels, height, blocksize, width, blocksize)
    x = x.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape(batch, channels * blocksize**2, height, width)
