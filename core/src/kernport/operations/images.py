"""Convolution and pooling, on (batch, channels, height, width) or (batch, channels, length).

The arguments are PyTorch's. An axis's padding may also be a pair, for its two ends.
"""

import math
from collections.abc import Callable
from typing import Any

from kernport.arguments import as_array, as_destination, as_flag, as_integer, as_shaped, check_axes
from kernport.devices import Array
from kernport.dispatch import dispatch
from kernport.dtypes import DType, floating, promote
from kernport.errors import DTypeError, InvalidArgument, ShapeError, unknown
from kernport.expressions import Expression
from kernport.operations.arithmetic import as_activation
from kernport.shortcuts import operation
from kernport.weights import Weights
from kernport.windows import Window

_IMAGES = "batch", "channels", "height", "width"
_PIXELS = "batch", "height", "width", "channels"
_POOLS = "max", "mean", "mean_inside"


@operation
def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    activation: str | Expression | None = None,
    out: Array | None = None,
) -> Array:
    """Correlate x with filters (outputs, channels / groups, height, width), as `linear` does."""
    x, weight, groups = as_array("x", x), as_array("weight", weight), as_integer("groups", groups)
    check_axes("x", x, *_IMAGES)
    check_axes("weight", weight, "outputs", "channels / groups", "height", "width")
    outputs, channels = weight.shape[:2]
    if groups < 1 or outputs % groups or channels * groups != x.shape[1]:
        raise ShapeError(f"x {x.shape} and weight {weight.shape} do not make {groups} groups")
    bias = as_shaped("bias", bias, (outputs,))
    window = Window.of(weight.shape[2:], stride, dilation, padding)
    shape = x.shape[0], outputs, *window.positions(x.shape)
    arguments = x, weight, bias, window, groups, as_activation(activation)
    return dispatch("conv2d", arguments, shape, floating(promote(x.dtype, weight.dtype)), out)


@operation
def conv2d_nhwc(
    x: Any,
    filters: Weights,
    size: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    residual: Any = None,
    activation: str | Expression | None = None,
    out: Array | None = None,
) -> Array:
    """`activation(convolution + bias + residual)` on (batch, height, width, channels).

    Each row of `filters` is one output's (height, width, channels / groups), flattened. Backends
    prepare them once, which makes this the quicker convolution for a network.
    """
    x, groups = as_array("x", x), as_integer("groups", groups)
    check_axes("x", x, *_PIXELS)
    if not isinstance(filters, Weights):
        raise DTypeError("filters must be Weights, as `quantize` makes them")
    window, (outputs, inputs) = Window.of(size, stride, dilation, padding), filters.shape
    channels, left_over = divmod(inputs, math.prod(window.size))
    if groups < 1 or outputs % groups or left_over or channels * groups != x.shape[3]:
        raise ShapeError(
            f"x {x.shape} and filters {filters.shape} of size {window.size} "
            f"do not make {groups} groups"
        )
    shape = x.shape[0], *window.positions(x.shape[:3]), outputs
    bias, residual = as_shaped("bias", bias, (outputs,)), as_shaped("residual", residual, shape)
    arguments = x, filters, bias, residual, window, groups, as_activation(activation)
    return dispatch("conv2d_nhwc", arguments, shape, floating(x.dtype), out)


@operation
def pool2d_nhwc(
    x: Any,
    kind: str,
    size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    out: Array | None = None,
) -> Array:
    """Pooling on (batch, height, width, channels).

    `kind` is "max", "mean", or "mean_inside", which leaves padding out of the count.
    """
    if kind not in _POOLS:
        raise InvalidArgument(unknown("kind of pooling", kind, _POOLS))
    check_axes("x", x := as_array("x", x), *_PIXELS)
    window, dtype = _pool_window(size, stride, padding, dilation), _pooled(kind, x)
    shape = x.shape[0], *window.positions(x.shape[:3]), x.shape[3]
    return dispatch("pool2d_nhwc", (kind, x, window), shape, dtype, out)


@operation
def conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: int = 1,
    padding: Any = 0,
    dilation: int = 1,
    groups: int = 1,
    activation: str | Expression | None = None,
    out: Array | None = None,
) -> Array:
    """`conv2d` for sequences, with filters (outputs, channels / groups, length)."""
    check_axes("weight", weight := as_array("weight", weight), "outputs", "channels", "length")
    window = (1, stride), (0, padding), (1, dilation)
    return _as_image(conv2d, x, out, weight[:, :, None], bias, *window, groups, activation)


@operation
def max_pool2d(
    x: Any, size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, out: Any = None
) -> Array:
    """The largest value in each window. The stride defaults to the size."""
    return _pool("max", x, size, stride, padding, dilation, out)


@operation
def avg_pool2d(
    x: Any,
    size: Any,
    stride: Any = None,
    padding: Any = 0,
    count_padding: bool = True,
    out: Array | None = None,
) -> Array:
    """The mean of each window, in which padding counts as zeros or else not at all."""
    kind = "mean" if as_flag("count_padding", count_padding) else "mean_inside"
    return _pool(kind, x, size, stride, padding, 1, out)


@operation
def max_pool1d(
    x: Any, size: int, stride: Any = None, padding: Any = 0, dilation: int = 1, out: Any = None
) -> Array:
    """`max_pool2d` for sequences."""
    stride = None if stride is None else (1, stride)
    return _as_image(max_pool2d, x, out, (1, size), stride, (0, padding), (1, dilation))


@operation
def avg_pool1d(
    x: Any,
    size: int,
    stride: Any = None,
    padding: Any = 0,
    count_padding: bool = True,
    out: Array | None = None,
) -> Array:
    """`avg_pool2d` for sequences."""
    stride = None if stride is None else (1, stride)
    return _as_image(avg_pool2d, x, out, (1, size), stride, (0, padding), count_padding)


def _pool(
    kind: str, x: Any, size: Any, stride: Any, padding: Any, dilation: Any, out: Any
) -> Array:
    check_axes("x", x := as_array("x", x), *_IMAGES)
    window = _pool_window(size, stride, padding, dilation)
    shape = *x.shape[:2], *window.positions(x.shape)
    return dispatch("pool2d", (kind, x, window), shape, _pooled(kind, x), out)


def _pool_window(size: Any, stride: Any, padding: Any, dilation: Any) -> Window:
    window = Window.of(size, size if stride is None else stride, dilation, padding)
    if any(max(ends) >= reach for ends, reach in zip(window.padding, window.reach, strict=True)):
        raise InvalidArgument(f"padding {padding} would leave windows with nothing in them")
    return window


def _pooled(kind: str, x: Array) -> DType:
    return x.dtype if kind == "max" else floating(x.dtype)


def _as_image(function: Callable[..., Array], x: Any, out: Any, *arguments: Any) -> Array:
    """Apply a function of images to sequences, as images of one row."""
    check_axes("x", x := as_array("x", x), "batch", "channels", "length")
    if out is None:
        return function(x[:, :, None], *arguments)[:, :, 0]
    check_axes("out", out := as_destination(out), "batch", "channels", "length")
    function(x[:, :, None], *arguments, out=out[:, :, None])
    return out
