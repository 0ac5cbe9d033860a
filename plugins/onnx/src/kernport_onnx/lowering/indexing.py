"""Operators that pick elements by their places."""

import kernport as kp
from kernport import Array
from kernport.arguments import as_axis
from kernport_graph import arange
from kernport_onnx.lowering.arrays import along, constant, scalar, take
from kernport_onnx.lowering.registry import lowers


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
