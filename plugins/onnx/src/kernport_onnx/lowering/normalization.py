"""Operators that rescale."""

import math
from collections.abc import Callable, Sequence

import kernport as kp
from kernport import Array
from kernport.arguments import as_axis
from kernport.dtypes import widened
from kernport_graph import arange
from kernport_onnx.lowering.arrays import as_type, on_axis
from kernport_onnx.lowering.registry import lowers
from kernport_onnx.lowering.windows import Axis, fold
from kernport_onnx.messages import dtype_of
from kernport_onnx.nodes import Node


def _merged_from(x: Array, axis: int) -> Array:
    axis = axis if axis == x.ndim else as_axis(axis, x.shape)
    return x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))


def _affine(x: Array, scale: Array, bias: Array | None) -> Array:
    x = kp.multiply(x, scale)
    return x if bias is None else kp.add(x, bias)


def _by_channel(x: Array, scale: Array, bias: Array) -> Array:
    if x.ndim > 1:
        scale, bias = on_axis(scale, 1, x.ndim), on_axis(bias, 1, x.ndim)
    return as_type(_affine(x, scale, bias), x.dtype)


def _hardmax(x: Array, axis: int = -1) -> Array:
    if x.size == 0:
        return x
    places = on_axis(arange(x.shape[axis]), axis, x.ndim)
    return kp.cast(kp.equal(places, kp.argmax(x, axis, keepdims=True)), x.dtype)


_MAXIMA: dict[str, Callable[..., Array]] = {
    "Softmax": kp.softmax,
    "LogSoftmax": kp.log_softmax,
    "Hardmax": _hardmax,
}


@lowers(*_MAXIMA)
def softmax(x: Array, *, axis: int | None = None, node: Node) -> Array:
    function = _MAXIMA[node.operator]
    if node.version >= 13:
        return function(x, -1 if axis is None else axis)
    return function(_merged_from(x, 1 if axis is None else axis)).reshape(x.shape)


def _moments(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    """The mean and the variance. ONNX's function bodies lose the latter's digits to the former."""
    mean = kp.mean(x := as_type(x, widened(x.dtype)), (*axes,), keepdims=True)
    centred = kp.subtract(x, mean)
    return mean, kp.mean(kp.multiply(centred, centred), (*axes,), keepdims=True)


@lowers("LayerNormalization", "RMSNormalization")
def layer_norm(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
) -> tuple[Array, ...]:
    rows, vectors = _merged_from(x, axis), [each for each in (scale, bias) if each is not None]
    norm: Callable[..., Array] = (
        kp.layer_norm if node.operator == "LayerNormalization" else kp.rms_norm
    )
    if all(each.shape == x.shape[axis:] for each in vectors):
        vectors = [each.reshape(each.size) for each in vectors]
        y = norm(rows, *vectors, eps=epsilon).reshape(x.shape)
    else:
        y = _affine(norm(rows, eps=epsilon).reshape(x.shape), scale, bias)
    if len(node.outputs) == 1:
        return (as_type(y, scale.dtype),)
    mean, variance = _moments(x, range(as_axis(axis, x.shape), x.ndim))
    stashed = mean, kp.rsqrt(kp.add(variance, epsilon))
    return as_type(y, scale.dtype), *(as_type(each, dtype_of(stash_type)) for each in stashed)


@lowers("BatchNormalization")
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    node: Node,
) -> tuple[Array, ...]:
    """Before opset 14, a node trains if it asks for the statistics."""
    statistics = []
    if training_mode or len(node.outputs) > 1:
        moments = _moments(x, [axis for axis in range(x.ndim) if axis != 1])
        current = [each.reshape(mean.shape) for each in moments]
        running = (
            kp.add(kp.multiply(old, momentum), kp.multiply(new, 1 - momentum))
            for old, new in zip((mean, variance), current, strict=True)
        )
        statistics = [as_type(each, mean.dtype) for each in (*running, *current)]
        mean, variance = current
    factor = kp.divide(scale, kp.sqrt(kp.add(as_type(variance, widened(variance.dtype)), epsilon)))
    return _by_channel(x, factor, kp.subtract(bias, kp.multiply(mean, factor))), *statistics


@lowers("InstanceNormalization")
def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    normed = kp.layer_norm(_merged_from(x, 2), eps=epsilon)
    return _by_channel(normed.reshape(x.shape), scale, bias)


@lowers("GroupNormalization")
def group_norm(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
) -> Array:
    """Before opset 21, the scale and the bias are for each group and not each channel."""
    if x.shape[1] % num_groups:
        raise kp.ShapeError(f"{int(x.shape[1])} channels do not make {num_groups} groups")
    groups = x.reshape(x.shape[0], num_groups, x.shape[1] // num_groups * math.prod(x.shape[2:]))
    normed = kp.layer_norm(groups, eps=epsilon)
    normed = normed.reshape(x.shape) if node.version >= 21 else normed
    return _by_channel(normed, scale, bias).reshape(x.shape)


@lowers("MeanVarianceNormalization")
def standardize(x: Array, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Array:
    mean, variance = _moments(x, axes or range(x.ndim))
    return as_type(kp.divide(kp.subtract(x, mean), kp.add(kp.sqrt(variance), epsilon)), x.dtype)


@lowers("LpNormalization")
def lp_norm(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    if p not in (1, 2):
        raise kp.InvalidArgument(f"p must be 1 or 2, not {p}")
    y = as_type(x, widened(x.dtype))
    norm = kp.sum(kp.abs(y) if p == 1 else kp.multiply(y, y), axis, keepdims=True)
    norm = norm if p == 1 else kp.sqrt(norm)
    return as_type(kp.where(kp.equal(norm, 0), 0, kp.divide(y, norm)), x.dtype)


@lowers("LRN")
def local_response_norm(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    if x.size == 0:
        return x
    y, neighbours = as_type(x, widened(x.dtype)), Axis(size).sharing(size - 1, "SAME_UPPER")
    squares = fold(kp.add, kp.multiply(y, y), 1, neighbours)
    factors = kp.pow(kp.add(kp.multiply(squares, alpha / size), bias), -beta)
    return as_type(kp.multiply(y, factors), x.dtype)
