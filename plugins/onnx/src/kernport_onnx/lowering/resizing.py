"""Resize, one axis after another. Which pixels make each new one is worked out while tracing."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

import kernport as kp
from kernport import Array, Expression
from kernport.arguments import as_axis
from kernport.dtypes import FLOAT32, DType, is_float, widened
from kernport.errors import unknown
from kernport_graph import Tensor, broadcast_to
from kernport_onnx.lowering.arrays import as_type, constant, full, on_axis, take, with_size
from kernport_onnx.lowering.registry import lowers, need_values
from kernport_onnx.lowering.sampling import cubic_far, cubic_near
from kernport_onnx.nodes import Node

X, Y, Z = map(Expression.input, range(3))


class _Stretch(NamedTuple):
    """What becomes of one axis."""

    old: int
    new: int
    #: A fraction if it comes from sizes, and otherwise the model's float32.
    scale: Fraction | np.float32
    #: The part of the old axis to crop, from 0 to 1.
    roi: tuple[float, float]

    def unscaled(self, places: Any, dtype: Any) -> Any:
        """Divided by the scale. In float32, 1 / float32(1 / 3) is the 3 that the model means."""
        if isinstance(self.scale, Fraction):
            return places * self.scale.denominator / self.scale.numerator
        return (places.astype(dtype) / self.scale).astype(float)

    def spanning(self, places: Any, start: float, end: float) -> Any:
        """Spread evenly between two points of the old axis, both included."""
        steps = max(self.new - 1, 1)
        return (start * (steps - places) + end * places) * (self.old - 1) / steps


def _half_pixel(axis: _Stretch, places: Any, dtype: Any) -> Any:
    return axis.unscaled(places + 0.5, dtype) - 0.5


def _half_pixel_symmetric(axis: _Stretch, places: Any, dtype: Any) -> Any:
    return axis.unscaled(places - (axis.new - 1) / 2, dtype) + (axis.old - 1) / 2


def _cropped(axis: _Stretch, places: Any, dtype: Any) -> Any:
    return axis.spanning(places if axis.new > 1 else places + 0.5, *axis.roi)


#: Where in the old axis each new pixel lies.
_SOURCES: dict[str, Callable[[_Stretch, Any, Any], Any]] = {
    "asymmetric": _Stretch.unscaled,
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _half_pixel_symmetric,
    "pytorch_half_pixel": lambda axis, *others: _half_pixel(axis, *others) * (axis.new > 1),
    "tf_half_pixel_for_nn": lambda axis, places, dtype: axis.unscaled(places + 0.5, dtype),
    "align_corners": lambda axis, places, dtype: axis.spanning(places, 0, 1),
    "tf_crop_and_resize": _cropped,
}

#: How near to a half counts as a tie, given that the scale has been rounded to float32.
_TIE = 1e-6

_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda places: np.ceil(places - 0.5 - _TIE),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5 + _TIE),
}

_POLICIES = {"stretch": None, "not_larger": min, "not_smaller": max}

#: How far each mode's filter reaches.
_RADII = {"nearest": 0, "linear": 1, "cubic": 2}


@lowers("Resize", static="scales sizes")
def resize(
    x: Array,
    roi: Array | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    node: Node,
) -> Array:
    sources = _chosen("coordinate_transformation_mode", coordinate_transformation_mode, _SOURCES)
    policy = _chosen("keep_aspect_ratio_policy", keep_aspect_ratio_policy, _POLICIES)
    radius, rounding = _chosen("mode", mode, _RADII), _chosen("rounding", nearest_mode, _ROUNDINGS)
    axes = [as_axis(axis, x.shape) for axis in axes or range(x.ndim)]
    stretches = _stretches(
        x, axes, _ends(roi) if sources is _cropped else [], scales, sizes, policy
    )
    shape = [stretches[at].new if at in stretches else n for at, n in enumerate(x.shape)]
    if 0 in shape:
        return full(shape, 0, x.dtype)
    if x.size == 0:
        raise kp.ShapeError(f"an empty input cannot be resized to {[*map(int, shape)]}")
    # Whether a scale that changes no size moves pixels is unclear. This is onnxruntime's answer.
    resized = {at: axis for at, axis in stretches.items() if axis.old != axis.new}
    if sources is not _cropped and (antialias or not resized):
        stretches = resized
    if not stretches:
        return x

    y, outside = as_type(x, _precision(x.dtype)) if radius else x, np.asarray(False)
    # The last axis goes first: its gather is the slowest, and the data is then still small.
    for at, axis in sorted(stretches.items(), reverse=True):
        places = sources(axis, np.arange(float(axis.new)), float if radius else FLOAT32)
        if sources is _cropped:
            outside = outside | on_axis((places < 0) | (places > axis.old - 1), at, x.ndim)
        if radius:
            squeeze = min(float(axis.scale), 1) if antialias else 1
            pixels, weights = _filter(places, radius, squeeze, cubic_coeff_a)
            if exclude_outside:
                weights = weights * ((pixels >= 0) & (pixels < axis.old))
            y = _weighted(y, at, pixels.clip(0, axis.old - 1), weights)
        else:
            # Opset 10 rounds up where it shrinks, which the version converter has no way to say.
            rounded = np.ceil if node.file.opset == 10 and axis.scale < 1 else rounding
            y = _pick(y, rounded(places).clip(0, axis.old - 1), at)
    if outside.any():
        y = kp.where(
            constant(outside, bool), np.asarray(extrapolation_value).astype(y.dtype).item(), y
        )
    if radius and not is_float(x.dtype):  # The spec is silent. This is how onnxruntime rounds.
        y = kp.clamp(kp.rint(y) if antialias else y, *_limits(x.dtype))
    return as_type(y, x.dtype)


def _chosen(option: str, name: str, table: dict[str, Any]) -> Any:
    if name not in table:
        raise kp.InvalidArgument(unknown(option, name, table))
    return table[name]


def _ends(roi: Array | None) -> list[float]:
    """Only a crop reads the region, so that in any other mode it may be data."""
    if isinstance(roi, Tensor):
        need_values()
    return [] if roi is None else np.asarray(roi, float).tolist()


def _stretches(
    x: Array,
    axes: Sequence[int],
    roi: list[float],
    scales: list[float] | None,
    sizes: list[int] | None,
    policy: Callable[..., Fraction] | None,
) -> dict[int, _Stretch]:
    """The axes that change. The others keep their symbolic sizes."""
    if bool(scales) == bool(sizes) or len(amounts := sizes or scales or ()) != len(axes):
        raise kp.InvalidArgument(f"it needs either scales or sizes, for {len(axes)} axes")
    if min(amounts) < 0:
        raise kp.InvalidArgument(f"its scales or sizes must not be negative: {amounts}")
    roi = roi or [0.0] * len(axes) + [1.0] * len(axes)
    crops = zip(roi[: len(axes)], roi[len(axes) :], strict=True)
    common = None
    if sizes and policy:
        common = policy(
            Fraction(int(n), int(x.shape[at])) for at, n in zip(axes, sizes, strict=True)
        )
    stretches = {}
    for at, amount, crop in zip(axes, amounts, crops, strict=True):
        if common is None and crop == (0, 1) and amount == (x.shape[at] if sizes else 1):
            continue
        old = int(x.shape[at])
        if sizes:
            ratio = Fraction(int(amount), max(old, 1)) if common is None else common
            new = int(amount) if common is None else math.floor(ratio * old + Fraction(1, 2))
            stretches[at] = _Stretch(old, new, ratio, crop)
        else:
            scale = np.float32(amount)
            stretches[at] = _Stretch(old, int(scale * np.float32(old)), scale, crop)
    return stretches


def _precision(dtype: DType) -> DType:
    return widened(dtype) if is_float(dtype) else np.promote_types(dtype, FLOAT32)


def _limits(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _filter(places: Any, radius: int, squeeze: float, a: float) -> tuple[Any, Any]:
    """The pixels that make each place, and their weights, as (taps, places)."""
    reach = math.ceil(radius / squeeze)
    pixels = np.floor(places) + np.arange(1 - reach, reach + 1)[:, None]
    distances = np.minimum(abs(pixels - places) * squeeze, radius)
    if radius == 1:
        return pixels, 1 - distances
    return pixels, np.where(distances <= 1, cubic_near(distances, a), cubic_far(distances, a))


def _weighted(x: Array, axis: int, pixels: Any, weights: Any) -> Array:
    totals = weights.sum(0)
    weights = weights / np.where(totals == 0, 1, totals)
    # A pixel without weight must not bring its NaN along, so the heaviest is read in its place.
    pixels = np.where(weights == 0, np.take_along_axis(pixels, weights.argmax(0)[None], 0), pixels)
    if len(pixels) == 2:
        shares = on_axis(constant(weights[1], x.dtype), axis, x.ndim)
        ends = _pick(x, pixels[0], axis), _pick(x, pixels[1], axis)
        return kp.elementwise(_BLEND, *ends, shares)
    shares = constant(weights, x.dtype).reshape(*weights.shape, *[1] * (x.ndim - 1 - axis))
    return kp.sum(kp.multiply(take(x, constant(pixels, np.int64), axis), shares), axis)


#: Exact between equal pixels, which matters for infinities and where integers are truncated.
_BLEND = Expression("where", Expression("equal", X, Y), X, X * (1 - Z) + Y * Z)


def _pick(x: Array, places: Any, axis: int) -> Array:
    """Where that only repeats each element, it takes no gather."""
    old = int(x.shape[axis])
    repeats = len(places) // old
    if not np.array_equal(places, np.arange(old).repeat(repeats)):
        return take(x, constant(places, np.int64), axis)
    spread = broadcast_to(
        x.reshape(with_size(x.shape, axis, old, 1)), with_size(x.shape, axis, old, repeats)
    )
    return spread.reshape(with_size(x.shape, axis, len(places)))
