"""Conversions among all element types. kernport's own casts know no text and no narrow types."""

from typing import Any

import numpy as np

import kernport as kp
from kernport import Array
from kernport.dtypes import DType
from kernport_onnx.lowering.arrays import as_type
from kernport_onnx.lowering.registry import lowers, need_values
from kernport_onnx.messages import dtype_of
from kernport_onnx.values import is_numeric


@lowers("Cast", takes="tensors")
def cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    return converted(x, dtype_of(to), saturate, round_mode)


@lowers("CastLike", takes="tensors")
def cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return converted(x, like.dtype, saturate, round_mode)


def converted(x: Array, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Array:
    """The options concern only 8-bit floats."""
    if x.dtype == dtype or (is_numeric(x.dtype) and is_numeric(dtype)):
        return as_type(x, dtype)
    need_values()
    from onnx import numpy_helper

    if x.dtype.hasobject:
        x = _parsed(x, dtype)
    elif not is_numeric(x.dtype):  # NumPy has no casts from one narrow type to another.
        x = x.astype(np.int8 if "int" in x.dtype.name else np.float32)
    if dtype.hasobject:
        return np.array([*map(_written, x.ravel().tolist())], object).reshape(x.shape)
    with np.errstate(all="ignore"):
        if dtype.name == "float8_e8m0fnu":
            x = _power_of_two(x.astype(np.float64), saturate, round_mode)
        elif saturate and dtype.name.startswith("float8"):
            x = numpy_helper.saturate_cast(x.astype(np.float64), dtype)
        elif x.dtype.kind not in "biu" and dtype.name.endswith(("int2", "int4")):
            x = np.rint(x.astype(np.float64))  # The spec rounds to these integers alone.
        return np.asarray(x).astype(dtype)


def _power_of_two(x: Array, saturate: int, round_mode: str) -> Array:
    """What float8e8m0 holds. The onnx package has zero and infinity otherwise than the spec."""
    low, high = 2.0**-127, 2.0**127
    fraction, exponent = np.frexp(x.clip(low, high))
    is_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[round_mode]
    is_held = ~np.isnan(x) if saturate else (x >= low) & (x <= high)
    return np.where(is_held, np.ldexp(0.5, exponent + is_up), np.nan)


def _parsed(text: Array, dtype: DType) -> Array:
    """Integers do not pass through floats, which would round the large ones."""
    try:
        if "int" not in dtype.name:
            return text.astype(np.float64)
        numbers = [
            int(x) if x.strip().lstrip("+-").isdecimal() else int(float(x)) for x in text.flat
        ]
    except (OverflowError, ValueError) as error:
        raise kp.InvalidArgument(f"its input is no {dtype}: {error}") from None
    return np.array([n % (1 << 64) for n in numbers], np.uint64).view(np.int64).reshape(text.shape)


def _written(number: Any) -> str:
    """The spec leaves the digits open. These are onnxruntime's."""
    if not isinstance(number, float):
        return str(int(number))
    return f"{number:.8g}".replace("inf", "INF").replace("nan", "NaN")
