"""The operators of object detectors, which work on boxes."""

import math
from typing import Any

import numpy as np

import kernport as kp
from kernport import Array
from kernport.dtypes import widened
from kernport.errors import unknown
from kernport_onnx.lowering.host import in_numpy
from kernport_onnx.lowering.registry import lowers
from kernport_onnx.nodes import Node

_SHIFTS = {"half_pixel": 0.5, "output_half_pixel": 0.0}


@lowers("RoiAlign")
def roi_align(
    x: Array,
    boxes: Array,
    images: Array,
    *,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    node: Node,
) -> Any:
    name = coordinate_transformation_mode or "output_" * (node.version < 16) + "half_pixel"
    if name not in _SHIFTS:
        raise kp.InvalidArgument(unknown("coordinate_transformation_mode", name, _SHIFTS))
    if mode not in ("avg", "max"):
        raise kp.InvalidArgument(unknown("mode", mode, ("avg", "max")))
    shift, bins = _SHIFTS[name], (output_height, output_width)

    def align(x: Array, boxes: Array, images: Array) -> Array:
        pixels = np.ascontiguousarray(x.transpose(0, 2, 3, 1), widened(x.dtype))
        corners = boxes.astype(pixels.dtype).reshape(len(images), 2, 2) * spatial_scale - shift
        y = np.zeros((len(images), *bins, x.shape[1]), x.dtype)
        for pooled, image, (first, last) in zip(y, images, corners[..., ::-1], strict=True):
            size = last - first if shift else np.maximum(last - first, 1)
            axes = zip(first, size, bins, x.shape[2:], strict=True)
            (rows, down), (columns, across) = (_bilinear(*each, sampling_ratio) for each in axes)
            near = _image(pixels, image)[rows[:, :, None, None], columns]
            if near.size and mode == "avg":
                samples = down.shape[1] * across.shape[1] // 4
                means = np.matmul(across[:, None], near)[:, :, :, 0]
                pooled[...] = (means * down[:, :, None, None]).sum(1) / samples
            elif near.size:  # Of the weighted pixels and not the samples, as in ONNX's own cases.
                pooled[...] = (near * np.multiply.outer(down, across)[..., None]).max((1, 3))
        return y.transpose(0, 3, 1, 2)

    shape = boxes.shape[0], x.shape[1], *bins
    return in_numpy(node, align, x, boxes, images, returns=(shape, x.dtype))


def _bilinear(start: Any, size: Any, bins: int, length: int, samples: int) -> tuple[Array, Array]:
    """For each bin along an axis, the pixels on both sides of its samples, and their weights."""
    width = size / bins
    samples = samples or max(math.ceil(width), 0)
    starts = start + np.arange(bins, dtype=width.dtype)[:, None] * width
    places = starts + (np.arange(samples, dtype=width.dtype) + 0.5) * width / samples
    inside, places = (places >= -1) & (places <= length), places.clip(0, length - 1)
    below, shares = places.astype(int), places % 1
    pixels = np.hstack([below, np.minimum(below + 1, length - 1)])
    return pixels, np.hstack([(1 - shares) * inside, shares * inside])


def _image(batch: Array, index: int) -> Array:
    if not 0 <= index < len(batch):
        raise kp.OutOfRange(f"a region lies in image {index}, of a batch of {len(batch)}")
    return batch[index]


@lowers("MaxRoiPool")
def roi_pool(
    x: Array, boxes: Array, *, pooled_shape: list[int], spatial_scale: float = 1.0, node: Node
) -> Any:
    def pool(x: Array, boxes: Array) -> Array:
        scaled = boxes[:, 1:].astype(widened(x.dtype)).reshape(len(boxes), 2, 2) * spatial_scale
        corners = np.trunc(scaled.astype(float) + np.copysign(0.5, scaled)).astype(int)
        y = np.zeros((len(boxes), x.shape[1], *pooled_shape), x.dtype)
        for pooled, box, (first, last) in zip(y, boxes, corners[..., ::-1], strict=True):
            image = _image(x, int(box[0]))
            rows, columns = map(_bins, first, last, pooled_shape)
            for row, column in np.ndindex(*pooled_shape):
                if (part := image[:, rows[row], columns[column]]).size:
                    pooled[:, row, column] = part.max((1, 2))
        return y

    shape = boxes.shape[0], x.shape[1], *pooled_shape
    return in_numpy(node, pool, x, boxes, returns=(shape, x.dtype))


def _bins(first: int, last: int, count: int) -> list[slice]:
    """In float32, whose roundings the networks were trained with."""
    edges = np.arange(count + 1, dtype=np.float32) * np.float32(max(last - first + 1, 1) / count)
    starts, stops = (np.maximum(first + f(edges).astype(int), 0) for f in (np.floor, np.ceil))
    return [*map(slice, starts[:-1], stops[1:])]


@lowers("NonMaxSuppression")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    most: Any = None,
    iou_threshold: Any = None,
    score_threshold: Any = None,
    *,
    center_point_box: int = 0,
    node: Node,
) -> Any:
    def select(boxes: Array, scores: Array, *limits: Any) -> Array:
        if boxes.shape != (scores.shape[0], scores.shape[2], 4):
            raise kp.ShapeError(f"boxes of {boxes.shape} do not fit scores of {scores.shape}")
        most, overlap, least = (None if each is None else each.item() for each in limits)
        first, second = boxes[..., :2], boxes[..., 2:]
        if center_point_box:
            lows, highs = first - second / 2, first + second / 2
        else:
            lows, highs = np.minimum(first, second), np.maximum(first, second)
        selected = []
        for image, label in np.ndindex(scores.shape[:2]):
            row = scores[image, label]
            order = np.arange(len(row)) if least is None else np.flatnonzero(row > least)
            order = order[np.argsort(-row[order], kind="stable")]
            kept = _suppress(lows[image], highs[image], order, most or 0, overlap or 0)
            selected += [(image, label, box) for box in kept]
        return np.array(selected, np.int64).reshape(-1, 3)

    return in_numpy(node, select, boxes, scores, most, iou_threshold, score_threshold)


def _suppress(lows: Array, highs: Array, order: Array, most: int, threshold: float) -> list[int]:
    """Keep the best box, drop those that overlap it too much, and so on."""
    kept: list[int] = []
    while order.size and len(kept) < most:
        low, high = lows[order], highs[order]
        areas = (high - low).prod(1)
        shared = (np.minimum(high, high[0]) - np.maximum(low, low[0])).clip(0).prod(1)
        kept.append(order[0])
        order = order[1:][~(shared / (areas[0] + areas - shared) > threshold)[1:]]
    return kept
