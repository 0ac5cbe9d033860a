"""What lowerings do with arrays and tensors alike."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

import kernport as kp
from kernport.arguments import as_axis, check_broadcasts
from kernport.dtypes import DType, is_real
from kernport_onnx.lowering.registry import decline_if


def numeric_dtype(element_type: int) -> DType:
    """The dtype of an ONNX element type. Strings and types narrower than a byte are declined."""
    dtype = helper.tensor_dtype_to_np_dtype(element_type)
    decline_if(not is_real(dtype))
    return dtype


def constant(value: Any, dtype: Any) -> kp.Array:
    array = np.array(value, dtype)
    array.flags.writeable = False
    return array


def as_type(x: kp.Array, dtype: Any) -> kp.Array:
    return x if x.dtype == dtype else kp.cast(x, dtype)


def scalar(x: Any) -> Any:
    """A static input's one number, which models also give as a list of one."""
    return x[0] if isinstance(x, list) and len(x) == 1 else x


def viewable(x: kp.Array, sizes: Sequence[Any]) -> kp.Array:
    """x as something of which a view can have these sizes: NumPy would fix symbolic ones."""
    is_fixed = all(size is None or type(size) is int for size in sizes)
    return x if is_fixed or not isinstance(x, np.ndarray) else kp.copy(x)


def broadcast_to(x: kp.Array, shape: Sequence[int]) -> kp.Array:
    check_broadcasts("the input", x.shape, shape := tuple(shape))
    if isinstance(x := viewable(x, shape), np.ndarray):
        return np.broadcast_to(x, shape)
    kept = (0 if size == 1 else stride for size, stride in zip(x.shape, x.strides, strict=True))
    return replace(x, shape=shape, strides=(0,) * (len(shape) - x.ndim) + tuple(kept))


def full(shape: Sequence[int], value: Any, dtype: Any) -> kp.Array:
    return broadcast_to(constant(value, dtype), shape)


def iota(count: int, dtype: Any = np.int64) -> kp.Array:
    """0, 1, 2 and so on: the start of a table, so that one trace serves most symbolic counts."""
    capacity = count if type(count) is int else 4096
    while count > capacity:
        capacity *= 16
    return viewable(constant(np.arange(capacity), dtype), [count])[:count]


def along(x: kp.Array, axis: int, index: int | slice) -> kp.Array:
    """The view with an index or a slice applied to one axis."""
    ends = (index.start, index.stop) if isinstance(index, slice) else (index,)
    return viewable(x, ends)[(*[slice(None)] * as_axis(axis, x.shape), index, ...)]


def on_axis(vector: kp.Array, axis: int, ndim: int) -> kp.Array:
    """A vector as an array that broadcasts along all but one of so many axes."""
    return vector.reshape(vector.size, *[1] * (ndim - 1 - axis % ndim))


def with_size(shape: Sequence[int], axis: int, *sizes: int) -> tuple[int, ...]:
    """The shape with any number of sizes in the place of one."""
    return *shape[:axis], *sizes, *shape[axis + 1 :]


def padded(x: kp.Array, axis: int, before: int, after: int, value: kp.Array) -> kp.Array:
    """x with a value at both ends of an axis. A negative amount crops."""
    x = along(x, axis, slice(max(-before, 0), x.shape[axis] + min(after, 0)))
    if before <= 0 and after <= 0:
        return x
    first, last = (
        [broadcast_to(value, with_size(x.shape, axis, count))] if count > 0 else []
        for count in (before, after)
    )
    return kp.concat([*first, x, *last], axis)


def take(x: kp.Array, indices: kp.Array, axis: int) -> kp.Array:
    """`np.take`."""
    axis = as_axis(axis, x.shape)
    shape = with_size(x.shape, axis, *indices.shape)
    if axis == 0:
        rows = x.reshape(x.shape[0], math.prod(x.shape[1:]))
        return kp.gather_rows(rows, indices).reshape(shape)
    spread = broadcast_to(on_axis(indices, axis, x.ndim), with_size(x.shape, axis, indices.size))
    return kp.gather_along(x, spread, axis).reshape(shape)
