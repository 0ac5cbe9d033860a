"""Resize in its common forms, one axis after another."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import kernport as kp
from kernport import Array, Expression
from kernport.arguments import as_axis
from kernport.dtypes import is_float, widened
from kernport_graph import broadcast_to
from kernport_onnx.lowering.arrays import as_type, constant, on_axis, take, with_size
from kernport_onnx.lowering.registry import decline_if, lowers
from kernport_onnx.nodes import Node

X, Y, Z = map(Expression.input, range(3))

#: Where in an old length each new place lies. The new length may have a fraction.
_SOURCES: dict[str, Callable[[Any, int, float], Any]] = {
    "asymmetric": lambda places, old, new: places * old / new,
    "half_pixel": lambda places, old, new: (places + 0.5) * old / new - 0.5,
    "pytorch_half_pixel": lambda places, old, new: ((places + 0.5) * old / new - 0.5) * (new >= 2),
    "tf_half_pixel_for_nn": lambda places, old, new: (places + 0.5) * old / new,
    "align_corners": lambda places, old, new: places * (old - 1) / max(math.floor(new) - 1, 1),
}

_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
}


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
    """Opset 10 rounds up where it shrinks, which the version converter has no way to say."""
    decline_if(antialias or keep_aspect_ratio_policy != "stretch")
    decline_if(coordinate_transformation_mode not in _SOURCES)
    decline_if(mode != "nearest" and (mode != "linear" or not is_float(x.dtype)))
    axes = [as_axis(axis, x.shape) for axis in axes or range(x.ndim)]
    # The last axis goes first: its gather is the slowest, and the data is then still small.
    for axis, amount in sorted(zip(axes, sizes or scales or (), strict=True), reverse=True):
        if amount == (x.shape[axis] if sizes else 1):
            continue
        old = int(x.shape[axis])
        new = int(amount) if sizes else float(np.float32(amount) * np.float32(old))
        sources = _SOURCES[coordinate_transformation_mode]
        places = sources(np.arange(math.floor(new)), old, new if sizes else amount * old)
        places = places.clip(0, old - 1)
        if mode == "nearest":
            rounding = "ceil" if node.file.opset == 10 and new < old else nearest_mode
            x = _pick(x, _ROUNDINGS[rounding](places), axis)
        else:
            weights = on_axis(constant(places % 1, widened(x.dtype)), axis, x.ndim)
            ends = _pick(x, np.floor(places), axis), _pick(x, np.ceil(places), axis)
            x = as_type(kp.elementwise(X * (1 - Z) + Y * Z, *ends, weights), x.dtype)
    return x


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
