"""Operators whose results are views, or joins of views."""

import math
import operator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

import kernport as kp
from kernport import Array
from kernport.arguments import as_axis, broadcast
from kernport_graph import broadcast_to
from kernport_onnx.lowering.arrays import along, as_type, constant, padded, take, viewable
from kernport_onnx.lowering.registry import decline_if, lowers
from kernport_onnx.nodes import Node

#: Exporters write "to the end" as a huge number. Taking it so spares a guard on the size.
_ENDLESS = (1 << 31) - 1
#: onnxruntime takes these for the end when it steps backward too, where the spec takes nothing.
_LARGEST = _ENDLESS, (1 << 63) - 1


@lowers("Identity", takes="anything")
def identity(x: Any) -> tuple[Any]:
    return (x,)


@lowers("Reshape", static="shape", takes="views")
def reshape(x: Array, shape: list[int], *, allowzero: int = 0) -> Array:
    sizes = [x.shape[at] if not allowzero and size == 0 else size for at, size in enumerate(shape)]
    if any(size < -1 for size in sizes):
        raise kp.ShapeError(f"cannot reshape {x.shape} into {tuple(shape)}")
    if -1 in sizes and 0 in sizes:  # The other axes tell what it is, as for an empty batch.
        old, new = (math.prod(filter(None, each)) for each in (x.shape, sizes))
        sizes[sizes.index(-1)] = old // abs(new)
    return viewable(x, sizes).reshape(tuple(sizes))


@lowers("Flatten", takes="views")
def flatten(x: Array, *, axis: int = 1) -> Array:
    axis = axis if axis == x.ndim else as_axis(axis, x.shape)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@lowers("Squeeze", static="axes", takes="views")
def squeeze(x: Array, axes: list[int] | None = None) -> Array:
    if axes is None:
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = {as_axis(axis, x.shape) for axis in np.ravel(axes)}
    if any(x.shape[axis] != 1 for axis in dropped):
        raise kp.ShapeError(f"cannot squeeze axes {axes} of shape {x.shape}")
    return x[(*(0 if axis in dropped else slice(None) for axis in range(x.ndim)), ...)]


@lowers("Unsqueeze", static="axes", takes="views")
def unsqueeze(x: Array, axes: list[int]) -> Array:
    ndim = x.ndim + np.size(axes)
    added = np.lib.array_utils.normalize_axis_tuple(axes, ndim)
    return x[(*(None if axis in added else slice(None) for axis in range(ndim)), ...)]


@lowers("Transpose", takes="views")
def transpose(x: Array, *, perm: list[int] | None = None) -> Array:
    return x.transpose(perm) if perm else x.T


@lowers("Expand", static="shape", takes="tensors")
def expand(x: Array, shape: list[int]) -> Array:
    return broadcast_to(x, broadcast(x.shape, tuple(shape)))


@lowers("Tile", static="repeats", takes="tensors")
def tile(x: Array, repeats: list[int]) -> Array:
    pairs = list(zip(repeats, x.shape, strict=True))
    spread = broadcast_to(x[(None, slice(None)) * x.ndim + (...,)], [*sum(pairs, ())])
    return spread.reshape(tuple(map(math.prod, pairs)))


@lowers("Slice", static="starts ends axes steps", takes="views")
def take_slice(
    x: Array,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Array:
    ranges = zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True)
    for axis, start, end, step in ranges:
        if step < 0:  # Python would take nothing from before the start, and ONNX takes the first.
            start = max(start, -x.shape[axis])
        is_endless = end >= _ENDLESS if step > 0 else end in _LARGEST
        x = along(x, axis, slice(start, None if is_endless else end, step))
    return x


@lowers("Split", static="split", takes="views")
def split_parts(
    x: Array, split: list[int] | None = None, *, axis: int = 0, num_outputs: int = 0, node: Node
) -> tuple[Array, ...]:
    length, count = x.shape[as_axis(axis, x.shape)], len(node.outputs)
    if not split:
        each = (length + count - 1) // count
        split = [max(0, min(each, length - each * at)) for at in range(count)]
    if sum(split) != length or any(size < 0 for size in split):
        raise kp.ShapeError(f"cannot split {length} into {split}")
    return tuple(along(x, axis, slice(*ends)) for ends in pairwise([0, *accumulate(split)]))


@lowers("Concat")
def concat(*parts: Array, axis: int) -> Array:
    return parts[0] if len(parts) == 1 else kp.concat(parts, axis)


@lowers("Pad", static="pads axes")
def pad(
    x: Array,
    pads: list[int],
    value: Any = None,
    axes: list[int] | None = None,
    *,
    mode: str = "constant",
) -> Array:
    axes = [as_axis(axis, x.shape) for axis in axes or range(x.ndim)]
    value = as_type(value.reshape(()), x.dtype) if hasattr(value, "shape") else constant(0, x.dtype)
    grown = dict(zip(axes, map(operator.add, pads, pads[len(axes) :]), strict=False))
    is_empty = mode != "constant" and any(n + grown.get(at, 0) == 0 for at, n in enumerate(x.shape))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if mode == "constant" or is_empty:
            x = padded(x, axis, before, after, value)
        elif before or after:
            decline_if(mode not in ("edge", "reflect", "wrap"))
            kept = np.arange(max(-int(before), 0), int(x.shape[axis] + min(after, 0)))
            sources = np.pad(kept, (max(int(before), 0), max(int(after), 0)), mode)  # type: ignore[call-overload]
            x = take(x, constant(sources, np.int64), axis)
    return x


@lowers("DepthToSpace", takes="tensors")
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = x.shape
    block, depth = (blocksize, blocksize), channels // blocksize**2
    if mode == "DCR":
        x = x.reshape(batch, *block, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, depth, *block, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, depth, height * blocksize, width * blocksize)
