"""Images sampled at places that are data: GridSample, and the grids that it takes."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

import kernport as kp
from kernport import Array, Expression
from kernport.dtypes import FLOAT32, DType, is_float, widened
from kernport.errors import unknown
from kernport_graph import broadcast_to, from_sizes
from kernport_onnx.lowering.arrays import as_type, constant, full, padded
from kernport_onnx.lowering.registry import lowers

#: A place along an axis, and the length of that axis.
X, LENGTH = map(Expression.input, range(2))

_MODES = {"bilinear": "linear", "bicubic": "cubic"} | {x: x for x in ("nearest", "linear", "cubic")}
_PADDINGS = "zeros", "border", "reflection"


def cubic_near(distance: Any, a: float) -> Any:
    """Keys' cubic convolution kernel, for distances of up to 1."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def cubic_far(distance: Any, a: float) -> Any:
    """The same from 1 to 2."""
    return (((distance - 5) * distance + 8) * distance - 4) * a


class _Tap(NamedTuple):
    """One of the pixels along an axis that each sample is made of."""

    offset: Array
    weight: Array


def sample(
    x: Array,
    places: Sequence[Array],
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: bool = False,
) -> Array:
    """Images (batch, channels, ...) at these places (batch, ...), in pixels along each axis.

    The result has the dtype of the places. `align_corners` concerns only reflection.
    """
    (batch, channels, *lengths), dtype = x.shape, places[0].dtype
    shape, count = places[0].shape[1:], math.prod(places[0].shape[1:])
    if x.size == 0:
        return full((batch, channels, *shape), 0, dtype)
    x = as_type(x, dtype)
    if padding == "zeros":  # What lies outside reads a frame of zeros.
        for at in range(2, x.ndim):
            x = padded(x, at, 1, 1, constant(0, dtype))
    axes = []
    for at, (place, length) in enumerate(zip(places, lengths, strict=True)):
        place, step = place.reshape(batch, 1, count), math.prod(x.shape[at + 3 :])
        axes.append(_taps(place, length, step, mode, padding, align_corners))
    pixels, terms = x.reshape(batch, channels, math.prod(x.shape[2:])), []
    for corner in itertools.product(*axes):
        offsets, weights = zip(*corner, strict=True)
        indices = broadcast_to(reduce(kp.add, offsets), (batch, channels, count))
        terms.append(kp.multiply(kp.gather_along(pixels, indices, 2), reduce(kp.multiply, weights)))
    return reduce(kp.add, terms).reshape(batch, channels, *shape)


def _taps(
    place: Array, length: int, step: int, mode: str, padding: str, align_corners: bool
) -> list[_Tap]:
    def of_place(formula: Expression) -> Array:
        return kp.elementwise(formula, *[place, _as_scalar(length, place.dtype)][: formula.arity])

    def inside(pixel: Expression) -> Expression:
        if padding == "zeros":
            return _clamped(pixel, -1, LENGTH) + 1
        if padding == "reflection":
            pixel = _reflected(pixel, 0 if align_corners else 0.5)
        return _clamped(pixel, 0, LENGTH - 1)

    def tap(pixel: Expression, weight: Expression) -> _Tap:
        return _Tap(kp.multiply(kp.cast(of_place(pixel), np.int64), step), of_place(weight))

    below = Expression("floor", X)
    # An infinite place is as good as a distant one.
    t = Expression("where", Expression("equal", X, below), 0, X - below)
    if mode == "nearest":
        return [tap(inside(Expression("rint", X)), t * 0 + 1)]  # NaN stays NaN.
    if mode == "linear":
        return [tap(inside(below), 1 - t), tap(inside(below + 1), t)]
    a = -0.75
    weights = cubic_far(t + 1, a), cubic_near(t, a), cubic_near(1 - t, a), cubic_far(2 - t, a)
    return [tap(inside(below + at), weight) for at, weight in enumerate(weights, -1)]


def _as_scalar(size: int, dtype: DType) -> Array:
    return from_sizes(float, size, shape=(), dtype=dtype)


def _clamped(x: Expression, low: float, high: Expression) -> Expression:
    """NaN becomes `low`, so that the result is always an index."""
    return Expression("where", Expression("greater", x, low), Expression("minimum", x, high), low)


def _reflected(x: Expression, margin: float) -> Expression:
    """Mirrored to and fro between two walls, which stand so far outside the end pixels."""
    period = 2 * (LENGTH - 1 + 2 * margin)
    turns = Expression("rint", (x + margin) / period)
    return Expression("absolute", x + margin - turns * period) - margin


@lowers("GridSample")
def grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Array:
    if mode not in _MODES:
        raise kp.InvalidArgument(unknown("mode", mode, _MODES))
    if padding_mode not in _PADDINGS:
        raise kp.InvalidArgument(unknown("padding_mode", padding_mode, _PADDINGS))
    if (grid.ndim, grid.shape[0], grid.shape[-1]) != (x.ndim, x.shape[0], x.ndim - 2):
        raise kp.ShapeError(f"a grid of {grid.shape} does not fit images of {x.shape}")
    pixels = widened(x.dtype) if is_float(x.dtype) else np.promote_types(x.dtype, FLOAT32)
    grid, places = as_type(grid, np.promote_types(widened(grid.dtype), pixels)), []
    formula = (X + 1) / 2 * (LENGTH - 1) if align_corners else ((X + 1) * LENGTH - 1) / 2
    for at, length in enumerate(x.shape[2:], 1):  # The grid lists the last axis first.
        places.append(kp.elementwise(formula, grid[..., -at], _as_scalar(length, grid.dtype)))
    return as_type(sample(x, places, _MODES[mode], padding_mode, bool(align_corners)), x.dtype)


@lowers("AffineGrid", static="size")
def affine_grid(theta: Array, size: list[int], *, align_corners: int = 0) -> Array:
    (batch, _, *lengths), dtype = size, widened(theta.dtype)
    if theta.shape != (batch, len(lengths), len(lengths) + 1):
        raise kp.ShapeError(f"matrices of {theta.shape} do not fit images of {size}")

    def homogeneous(*lengths: int) -> Array:
        edges = [1 if align_corners else 1 - 1 / max(n, 1) for n in lengths]
        # A lone pixel is the last corner, as in onnxruntime.
        places = (np.linspace(edge, -edge, n)[::-1] for edge, n in zip(edges, lengths, strict=True))
        axes = np.meshgrid(*places, indexing="ij")
        return np.stack([*axes[::-1], np.ones(lengths)], -1).reshape(-1, len(lengths) + 1)

    shape = math.prod(lengths), len(lengths) + 1
    points = from_sizes(homogeneous, *lengths, shape=shape, dtype=dtype)
    grid = kp.gemm(points, as_type(theta, dtype).swapaxes(1, 2))
    return as_type(grid, theta.dtype).reshape(batch, *lengths, len(lengths))
