"""Pooling over any number of axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import kernport as kp
from kernport import Array
from kernport.dtypes import FLOAT32, is_float, widened
from kernport_graph import arange
from kernport_onnx.lowering.arrays import as_type, constant, full, on_axis, padded, take
from kernport_onnx.lowering.registry import lowers
from kernport_onnx.lowering.windows import (
    Axis,
    Sizes,
    axes_of,
    fitted,
    fold,
    in_two_axes,
    windows,
)
from kernport_onnx.nodes import Node


@lowers("MaxPool", "AveragePool", "LpPool")
def pool(
    x: Array,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    p: float = 2,
    pads: Sizes = None,
    storage_order: int = 0,
    strides: Sizes = None,
    node: Node,
) -> Array | tuple[Array, Array]:
    given = fitted(axes_of(kernel_shape, strides, dilations, pads), x, auto_pad)
    lengths, rounds_up = x.shape[2:], bool(ceil_mode) and auto_pad == "NOTSET"
    counts = [_positions(axis, n, rounds_up) for axis, n in zip(given, lengths, strict=True)]
    if x.size == 0 or 0 in counts:
        shape = *x.shape[:2], *counts
        return full(shape, 0, x.dtype), full(shape, 0, np.int64)
    axes = [*map(_overhanging, given, lengths, counts)]
    if node.operator == "LpPool":
        return _norm(x, p, lambda powers: _folded(kp.add, powers, axes, 0))
    if node.operator == "AveragePool":
        # What overhangs the padding does not count, as in PyTorch. But ONNX's own cases count it
        # in a dilated window, and onnxruntime before opset 19 in one that is wider than its input.
        is_dilated = any(axis.dilation > 1 for axis in axes)
        counted = axes if is_dilated or (node.version < 19 and not rounds_up) else given
        return _mean(x, axes, counted if count_include_pad else None)
    if len(node.outputs) > 1:
        return _largest_with_places(x, axes, storage_order)
    return as_type(_largest(_as_float(x), axes), x.dtype)


def _positions(axis: Axis, length: int, rounds_up: bool) -> int:
    """Like onnxruntime and ONNX's shape inference, this rounds a negative slack toward zero."""
    slack = axis.slack(length)
    if -2 * axis.stride < slack < 0:
        return int(slack > -axis.stride)
    count = axis.positions(length)
    # No window starts in the padding after the input.
    if rounds_up and slack % axis.stride and count * axis.stride < axis.padding[0] + length:
        return count + 1
    return count


def _overhanging(axis: Axis, length: int, count: int) -> Axis:
    """With room for a last window that reaches beyond the padding."""
    before, after = axis.padding
    extra = (count - 1) * axis.stride - axis.slack(length)
    return axis._replace(padding=(before, after + int(extra))) if extra > 0 else axis


def _as_float(x: Array) -> Array:
    """The kernels pool floats, which hold every 8-bit integer."""
    return x if is_float(x.dtype) else kp.cast(x, FLOAT32)


def _has_kernel(axes: Sequence[Axis]) -> bool:
    return all(max(axis.padding) < axis.reach for axis in axes)


def _folded(combine: Callable[..., Array], x: Array, axes: Sequence[Axis], fill: float) -> Array:
    for at, axis in enumerate(axes, 2):
        x = fold(combine, x, at, axis, fill)
    return x


def _largest(x: Array, axes: Sequence[Axis]) -> Array:
    def function(images: Array, size: Any, stride: Any, dilation: Any, padding: Any) -> Array:
        return kp.max_pool2d(images, size, stride, padding, dilation)

    if _has_kernel(axes):
        return _separately(function, x, axes)
    return _folded(kp.maximum, x, axes, -math.inf)


def _largest_with_places(x: Array, axes: Sequence[Axis], by_columns: int) -> tuple[Array, Array]:
    """The last axis goes first, so that of equal elements the earliest wins."""
    places = arange(x.size).reshape(x.shape)
    keys = kp.maximum(as_type(x, widened(_as_float(x).dtype)), -np.finfo(FLOAT32).max)
    for at, axis in reversed([*enumerate(axes, 2)]):
        keys, places = windows(keys, at, axis, -math.inf), windows(places, at, axis, 0)
        best = kp.argmax(keys, 0, keepdims=True)
        keys, places = (kp.gather_along(each, best, 0)[0] for each in (keys, places))
    largest = take(x.reshape(x.size), places, 0)
    if by_columns:
        order = arange(x.size).reshape(*x.shape[:2], *x.shape[:1:-1])
        places = take(order.transpose(0, 1, *range(x.ndim - 1, 1, -1)).reshape(x.size), places, 0)
    return largest, places


def _mean(x: Array, axes: Sequence[Axis], counted: Sequence[Axis] | None) -> Array:
    """`counted` has the padding that counts as zeros."""
    if counted is not None and counted != axes:  # The padding counts, but not the overhang.
        for at, axis in enumerate(counted, 2):
            x = padded(x, at, *axis.padding, constant(0, x.dtype))
        overhangs = [
            axis._replace(padding=(0, axis.padding[1] - inner.padding[1]))
            for axis, inner in zip(axes, counted, strict=True)
        ]
        return _mean(x, overhangs, None)

    def function(images: Array, size: Any, stride: Any, _: Any, padding: Any) -> Array:
        return kp.avg_pool2d(images, size, stride, padding, counted is not None)

    if _has_kernel(axes) and all(axis.dilation == 1 for axis in axes):
        return _separately(function, x, axes)
    y = _folded(kp.add, as_type(x, widened(x.dtype)), axes, 0)
    for at, axis in enumerate(axes, 2):
        counts = fold(kp.add, full([x.shape[at]], 1, y.dtype), 0, axis, counted is not None)
        y = kp.divide(y, on_axis(kp.maximum(counts, 1), at, x.ndim))
    return as_type(y, x.dtype)


def _norm(x: Array, p: float, total: Callable[[Array], Array]) -> Array:
    powers = kp.pow(kp.abs(as_type(x, widened(x.dtype))), p)
    return as_type(kp.pow(total(powers), 1 / p), x.dtype)


def _separately(function: Callable[..., Array], x: Array, axes: Sequence[Axis]) -> Array:
    """Pool any number of axes: first the later ones, and then the first."""
    if len(axes) <= 2:
        return in_two_axes(function, x, axes)
    batch, channels, depth, *rest = x.shape
    planes = _separately(function, x.reshape(batch, channels * depth, *rest), axes[1:])
    columns = planes.reshape(batch, channels, depth, math.prod(planes.shape[2:]))
    pooled = in_two_axes(function, columns, [axes[0], Axis(1)])
    return pooled.reshape(*pooled.shape[:3], *planes.shape[2:])


@lowers("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(x: Array, *, p: float = 2, node: Node) -> Array:
    axes = tuple(range(2, x.ndim))
    if node.operator == "GlobalLpPool":
        return _norm(x, p, lambda powers: kp.sum(powers, axes, keepdims=True))
    reduction = kp.max if node.operator == "GlobalMaxPool" else kp.mean
    return as_type(reduction(x, axes, keepdims=True), x.dtype)
