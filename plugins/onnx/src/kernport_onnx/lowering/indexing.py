"""Operators that pick elements by their places."""

from typing import Any

import numpy as np

import kernport as kp
from kernport import Array
from kernport.arguments import as_axis
from kernport_graph import arange
from kernport_onnx.lowering.arrays import along, as_type, constant, on_axis, scalar, take
from kernport_onnx.lowering.registry import lowers, need_values
from kernport_onnx.values import is_numeric


@lowers("Gather")
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return take(x, indices, axis)


@lowers("GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    for other, size in enumerate(indices.shape):
        if other != as_axis(axis, x.shape):
            x = along(x, other, slice(size))
    return kp.gather_along(x, indices, axis)


@lowers("Trilu", static="k")
def triangle(x: Array, k: int = 0, *, upper: int = 1) -> Array:
    rows, columns = x.shape[-2:]
    diagonals = kp.subtract(arange(columns), arange(rows)[:, None])
    kept = (kp.greater_equal if upper else kp.less_equal)(diagonals, scalar(k))
    return kp.where(kept, x, constant(0, x.dtype))


@lowers("OneHot", static="depth", takes="tensors")
def one_hot(indices: Array, depth: Any, values: Array, *, axis: int = -1) -> Array:
    depth, axis = scalar(depth), as_axis(axis, (*indices.shape, 1))
    depth = int(depth) if isinstance(depth, float) else depth
    indices = as_type(indices, np.int64).reshape(*indices.shape[:axis], 1, *indices.shape[axis:])
    from_start, from_end = (
        on_axis(arange(at, at + depth), axis, indices.ndim) for at in (0, -depth)
    )
    is_hot = kp.maximum(kp.equal(indices, from_start), kp.equal(indices, from_end))
    where: Any = kp.where if is_numeric(values.dtype) else np.where
    return where(is_hot, values[1, ...], values[0, ...])


@lowers("Compress", takes="tensors")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    """What the condition holds beyond the end of the axis picks nothing."""
    need_values()
    return np.compress(condition[: x.size if axis is None else x.shape[axis]], x, axis)


@lowers("Unique", takes="tensors")
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    need_values()
    x, axis = (x.ravel(), 0) if axis is None else (x, as_axis(axis, x.shape))
    # NumPy compares slices only of its own numbers, so each value's rank stands in for it.
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    _, firsts, inverse, counts = np.unique(ranks, True, True, True, axis)
    order = np.arange(len(firsts)) if sorted else np.argsort(firsts)
    places = firsts[order], np.argsort(order)[inverse.ravel()], counts[order]
    return x.take(places[0], axis), *(each.astype(np.int64) for each in places)
