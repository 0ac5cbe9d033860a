"""Convolution over one axis or two, and pooling."""

import math
from typing import Any, NamedTuple

import kernport as kp
from kernport import Array
from kernport.dtypes import is_float
from kernport_graph import arange
from kernport_onnx.lowering.arrays import along, constant, padded, stack, with_size
from kernport_onnx.lowering.registry import decline_if, lowers
from kernport_onnx.nodes import Node

Sizes = list[int] | None


class _Axis(NamedTuple):
    """How a window slides along one axis."""

    size: int
    stride: int = 1
    dilation: int = 1
    padding: tuple[int, int] = (0, 0)

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def sharing(self, total: int, auto_pad: str) -> "_Axis":
        """With so much padding, of which an odd one goes to the end that `auto_pad` names."""
        less, more = total // 2, total - total // 2
        return self._replace(padding=(less, more) if auto_pad == "SAME_UPPER" else (more, less))

    def for_length(self, length: int, auto_pad: str) -> "_Axis":
        if not auto_pad.startswith("SAME"):
            return self
        return self.sharing(max(self.reach - (int((length - 1) % self.stride) + 1), 0), auto_pad)

    def rounded_up(self, length: int) -> "_Axis":
        """With room for a last window that overhangs, unless that would start in the padding."""
        before, after = self.padding
        extra = int(-(length + before + after - self.reach) % self.stride)
        return (
            self._replace(padding=(before, after + extra)) if after + extra < self.reach else self
        )


def _axes(x: Array, size: Any, strides: Sizes, dilations: Sizes, pads: Sizes) -> list[_Axis]:
    count = x.ndim - 2
    ones, pads = [1] * count, pads or [0] * 2 * count
    ends = zip(pads[:count], pads[count:], strict=True)
    return [
        _Axis(*each) for each in zip(size, strides or ones, dilations or ones, ends, strict=True)
    ]


def _fitted(axes: list[_Axis], x: Array, auto_pad: str) -> list[_Axis]:
    return [axis.for_length(n, auto_pad) for axis, n in zip(axes, x.shape[2:], strict=True)]


def _in_two_axes(function: Any, x: Array, axes: list[_Axis]) -> Array:
    """Call `function(images, size, stride, dilation, padding)`. A sequence is one row."""
    if len(axes) == 2:
        return function(x, *zip(*axes, strict=True))
    return _in_two_axes(function, x[:, :, None], [_Axis(1), *axes])[:, :, 0]


def _convolve(x: Array, weight: Array, bias: Any, axes: list[_Axis], groups: int) -> Array:
    decline_if(len(axes) > 2)
    filters = weight if weight.ndim == 4 else weight[:, :, None]

    def function(images: Array, _: Any, stride: Any, dilation: Any, padding: Any) -> Array:
        return kp.conv2d(images, filters, bias, stride, padding, dilation, groups)

    return _in_two_axes(function, x, axes)


@lowers("Conv")
def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Array:
    axes = _fitted(_axes(x, weight.shape[2:], strides, dilations, pads), x, auto_pad)
    return _convolve(x, weight, bias, axes, group)


@lowers("ConvTranspose")
def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Array:
    """A convolution by the mirrored filters, of the input with zeros between its pixels."""
    axes, zero = _axes(x, weight.shape[2:], strides, dilations, pads), constant(0, x.dtype)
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
        spaced = padded(
            x.reshape(with_size(x.shape, at, x.shape[at], 1)), at + 1, 0, axis.stride - 1, zero
        )
        x = spaced.reshape(with_size(x.shape, at, x.shape[at] * axis.stride))
        before, after = (
            axis.reach - 1 - axis.padding[0],
            axis.reach - axis.padding[1] - axis.stride + extra,
        )
        x = padded(x, at, min(before, 0), min(after, 0), zero)
        axes[at - 2] = axis._replace(stride=1, padding=(max(before, 0), max(after, 0)))
        weight = along(weight, at, slice(None, None, -1))
    return _convolve(x, weight, bias, axes, group)


@lowers("MaxPool", "AveragePool")
def pool(
    x: Array,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    storage_order: int = 0,
    strides: Sizes = None,
    node: Node,
) -> Array | tuple[Array, Array]:
    axes = given = _fitted(_axes(x, kernel_shape, strides, dilations, pads), x, auto_pad)
    if ceil_mode:
        decline_if(auto_pad == "VALID")
        axes = [axis.rounded_up(n) for axis, n in zip(axes, x.shape[2:], strict=True)]
    decline_if(any(max(axis.padding) >= axis.reach for axis in axes))
    if len(node.outputs) > 1:
        decline_if(storage_order or not is_float(x.dtype))
        return _largest_with_places(x, axes)

    def largest(images: Array, size: Any, stride: Any, dilation: Any, padding: Any) -> Array:
        return kp.max_pool2d(images, size, stride, padding, dilation)

    def mean(images: Array, size: Any, stride: Any, dilation: Any, padding: Any) -> Array:
        decline_if(dilation != (1, 1))
        return kp.avg_pool2d(images, size, stride, padding, counts_padding)

    counts_padding = bool(count_include_pad) and axes == given
    if count_include_pad and not counts_padding:  # The padding counts, but not the overhang.
        for at, axis in enumerate(given):
            x = padded(x, at + 2, *axis.padding, constant(0, x.dtype))
            axes[at] = axis._replace(padding=(0, axes[at].padding[1] - axis.padding[1]))
    return _separately(largest if node.operator == "MaxPool" else mean, x, axes)


def _largest_with_places(x: Array, axes: list[_Axis]) -> tuple[Array, Array]:
    """The last axis goes first, so that of equal elements the earliest wins."""
    places = arange(x.size).reshape(x.shape)
    for at, axis in reversed([*enumerate(axes, 2)]):
        x, places = _windows(x, at, axis, -math.inf), _windows(places, at, axis, 0)
        best = kp.argmax(x, 0, keepdims=True)
        x, places = (kp.gather_along(each, best, 0)[0] for each in (x, places))
    return x, places


def _windows(x: Array, at: int, axis: _Axis, fill: float) -> Array:
    """The elements of each window, along a new first axis."""
    x = padded(x, at, *axis.padding, constant(fill, x.dtype))
    starts, span = range(0, axis.reach, axis.dilation), x.shape[at] - axis.reach + 1
    return stack([along(x, at, slice(start, start + span, axis.stride)) for start in starts], 0)


def _separately(function: Any, x: Array, axes: list[_Axis]) -> Array:
    """Pool any number of axes: first the later ones, and then the first."""
    if len(axes) <= 2:
        return _in_two_axes(function, x, axes)
    batch, channels, depth, *rest = x.shape
    planes = _separately(function, x.reshape(batch, channels * depth, *rest), axes[1:])
    columns = planes.reshape(batch, channels, depth, math.prod(planes.shape[2:]))
    pooled = _in_two_axes(function, columns, [axes[0], _Axis(1)])
    return pooled.reshape(*pooled.shape[:3], *planes.shape[2:])


@lowers("GlobalAveragePool", "GlobalMaxPool")
def global_pool(x: Array, *, node: Node) -> Array:
    decline_if(not is_float(x.dtype))
    reduction = kp.max if node.operator == "GlobalMaxPool" else kp.mean
    return reduction(x, tuple(range(2, x.ndim)), keepdims=True)
