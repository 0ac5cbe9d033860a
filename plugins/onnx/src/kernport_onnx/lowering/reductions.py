"""Operators that reduce axes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import kernport as kp
from kernport import Array
from kernport.arguments import as_axis
from kernport.dtypes import is_float, widened
from kernport_onnx.lowering.arrays import along, as_type, constant, full, largest, padded, scalar
from kernport_onnx.lowering.registry import lowers
from kernport_onnx.nodes import Node


def _square(x: Array) -> Array:
    return kp.multiply(x, x)


def _same(x: Array) -> Array:
    return x


def _comparable(x: Array) -> Array:
    """The kernels compare floats, which hold every integer of up to 16 bits."""
    return kp.cast(x, np.float32) if x.dtype.kind in "biu" and x.dtype.itemsize <= 2 else x


def _extreme(x: Array, axes: Any, keepdims: bool, is_max: bool) -> Array:
    """Of nothing, it is the far end of the dtype's range."""
    if x.size != 0:
        return (kp.max if is_max else kp.min)(_comparable(x), axes, keepdims)
    if x.dtype.kind in "iu":
        ends: Any = np.iinfo(x.dtype).max, np.iinfo(x.dtype).min
    else:
        ends = (True, False) if x.dtype == bool else (math.inf, -math.inf)
    return full(kp.sum(x, axes, keepdims).shape, ends[is_max], x.dtype)


_max, _min = partial(_extreme, is_max=True), partial(_extreme, is_max=False)


def _log_sum_exp(x: Array, axes: Any, keepdims: bool) -> Array:
    """Relative to the peak, so that no power overflows."""
    peak = kp.clamp(_max(x, axes, True), -largest(x.dtype), largest(x.dtype))
    total = kp.sum(kp.exp(kp.subtract(x, peak)), axes, keepdims)
    return kp.add(kp.log(total), peak.reshape(total.shape))


def _as_float(x: Array) -> Array:
    return as_type(x, x.dtype if is_float(x.dtype) else np.float64)


#: What is done to each element, how they are reduced, and what is done to the result.
_REDUCTIONS: dict[str, tuple[Callable[..., Array], ...]] = {
    "ReduceSum": (_same, kp.sum, _same),
    "ReduceMean": (_same, kp.mean, _same),
    "ReduceMax": (_same, _max, _same),
    "ReduceMin": (_same, _min, _same),
    "ReduceL1": (kp.abs, kp.sum, _same),
    "ReduceL2": (lambda x: _square(_as_float(x)), kp.sum, kp.sqrt),
    "ReduceSumSquare": (_square, kp.sum, _same),
    "ReduceLogSum": (_same, kp.sum, kp.log),
    "ReduceLogSumExp": (_as_float, _log_sum_exp, _same),
}


@lowers(*_REDUCTIONS, static="axes")
def reduce(
    x: Array,
    axes: list[int] | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
    node: Node,
) -> Array:
    before, reduction, after = _REDUCTIONS[node.operator]
    y = before(x if before is after else as_type(x, widened(x.dtype)))
    if axes not in (None, []):
        y = reduction(y, axes, keepdims)
    elif not noop_with_empty_axes:
        y = reduction(y, None, keepdims)
    return as_type(after(y), x.dtype)


@lowers("CumSum", static="axis")
def running_sum(x: Array, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Array:
    """By doubling: each step adds the sums from twice as far back as the one before."""
    axis, order = as_axis(scalar(axis), x.shape), slice(None, None, -1 if reverse else 1)
    length, sums = x.shape[axis], along(as_type(x, widened(x.dtype)), axis, order)

    def delayed(by: int) -> Array:
        return along(padded(sums, axis, by, 0, constant(0, sums.dtype)), axis, slice(length))

    reach = length if type(length) is int else 512  # Spare steps let one trace serve many lengths.
    while length > reach:
        reach *= 8
    for step in range(max(reach - 1, 0).bit_length()):
        sums = kp.add(sums, delayed(1 << step))
    return as_type(along(delayed(1) if exclusive else sums, axis, order), x.dtype)


@lowers("ArgMax", "ArgMin")
def arg_extreme(
    x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0, node: Node
) -> Array:
    if x.size == 0 and 0 in (shape := kp.sum(x, axis, bool(keepdims)).shape):
        return full(shape, 0, np.int64)
    x = _comparable(x) if node.operator == "ArgMax" else _in_reverse_order(_comparable(x))
    if not select_last_index:
        return kp.argmax(x, axis, bool(keepdims))
    from_the_end = kp.argmax(along(x, axis, slice(None, None, -1)), axis, bool(keepdims))
    return kp.subtract(int(x.shape[axis]) - 1, from_the_end)


@lowers("TopK", static="k")
def top_k(
    x: Array, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    if largest:
        values, indices = kp.top_k(_comparable(x), scalar(k), axis)
    else:
        _, indices = kp.top_k(_in_reverse_order(_comparable(x)), scalar(k), axis)
        values = kp.gather_along(x, indices, axis)
    return as_type(values, x.dtype), indices


def _in_reverse_order(x: Array) -> Array:
    if is_float(x.dtype):
        return kp.neg(x)
    return kp.subtract(np.iinfo(x.dtype).max + np.iinfo(x.dtype).min, x)
