"""What lowerings do with arrays and tensors alike."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import kernport as kp
from kernport.arguments import as_axis
from kernport.dtypes import DType
from kernport_graph import Size, as_tensor, broadcast_to
from kernport_onnx.values import frozen, is_numeric


def constant(value: Any, dtype: Any) -> kp.Array:
    return frozen(np.array(value, dtype))


def largest(dtype: DType) -> float:
    """The largest finite number of a floating-point dtype, bfloat16 included."""
    return float(np.nextafter(np.array(np.inf, dtype), np.array(0, dtype)))


def as_type(x: kp.Array, dtype: Any) -> kp.Array:
    return x if x.dtype == dtype else kp.cast(x, dtype)


def scalar(x: Any) -> Any:
    """A static input's one number, which models also give as a list of one."""
    return x[0] if isinstance(x, list) and len(x) == 1 else x


def viewable(x: kp.Array, sizes: Sequence[Any]) -> kp.Array:
    """x as something of which a view can have these sizes: NumPy would fix symbolic ones."""
    is_symbolic = Size in map(type, sizes) and not x.dtype.hasobject
    return as_tensor(x) if is_symbolic else x


def full(shape: Sequence[int], value: Any, dtype: Any) -> kp.Array:
    return broadcast_to(constant(value, dtype), shape)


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
    if (length := x.shape[axis] + min(before, 0) + min(after, 0)) < 0:  # It crops padding too.
        return broadcast_to(value, with_size(x.shape, axis, x.shape[axis] + before + after))
    x = along(x, axis, slice(max(-before, 0), max(-before, 0) + length))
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
    if isinstance(indices, np.ndarray) and indices.ndim == 0:
        return along(x, axis, int(indices))
    shape = with_size(x.shape, axis, *indices.shape)
    if axis == 0:
        rows = x.reshape(x.shape[0], math.prod(x.shape[1:]))
        return kp.gather_rows(rows, indices).reshape(shape)
    spread = broadcast_to(on_axis(indices, axis, x.ndim), with_size(x.shape, axis, indices.size))
    return kp.gather_along(x, spread, axis).reshape(shape)


def stack(parts: Sequence[kp.Array], axis: int) -> kp.Array:
    axis = as_axis(axis, (*parts[0].shape, 1))
    if not is_numeric(parts[0].dtype):
        return np.stack(parts, axis)
    return kp.concat([x[(*[slice(None)] * axis, None, ...)] for x in parts], axis)
