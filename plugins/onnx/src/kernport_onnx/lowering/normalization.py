"""Operators that rescale."""

import math
from collections.abc import Callable

import kernport as kp
from kernport import Array
from kernport.arguments import as_axis
from kernport.dtypes import widened
from kernport_graph import arange
from kernport_onnx.lowering.arrays import as_type, on_axis
from kernport_onnx.lowering.registry import decline_if, lowers
from kernport_onnx.nodes import Node


def _merged_from(x: Array, axis: int) -> Array:
    axis = as_axis(axis, x.shape)
    return x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))


def _affine(x: Array, scale: Array, bias: Array | None) -> Array:
    x = kp.multiply(x, scale)
    return x if bias is None else kp.add(x, bias)


def _by_channel(x: Array, scale: Array, bias: Array) -> Array:
    if x.ndim > 1:
        scale, bias = on_axis(scale, 1, x.ndim), on_axis(bias, 1, x.ndim)
    return as_type(_affine(x, scale, bias), x.dtype)


def _hardmax(x: Array, axis: int = -1) -> Array:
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
) -> Array:
    decline_if(len(node.outputs) > 1)
    rows, vectors = _merged_from(x, axis), [each for each in (scale, bias) if each is not None]
    norm: Callable[..., Array] = (
        kp.layer_norm if node.operator == "LayerNormalization" else kp.rms_norm
    )
    if all(each.shape == x.shape[axis:] for each in vectors):
        y = norm(rows, *(each.reshape(-1) for each in vectors), eps=epsilon).reshape(x.shape)
    else:
        y = _affine(norm(rows, eps=epsilon).reshape(x.shape), scale, bias)
    return as_type(y, scale.dtype)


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
) -> Array:
    decline_if(training_mode or len(node.outputs) > 1)
    factor = kp.divide(scale, kp.sqrt(kp.add(as_type(variance, widened(variance.dtype)), epsilon)))
    return _by_channel(x, factor, kp.subtract(bias, kp.multiply(mean, factor)))


@lowers("InstanceNormalization")
def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    normed = kp.layer_norm(_merged_from(x, 2), eps=epsilon)
    return _by_channel(normed.reshape(x.shape), scale, bias)
