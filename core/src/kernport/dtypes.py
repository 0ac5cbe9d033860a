"""How dtypes combine: as in NumPy, with bfloat16 as one more floating-point type."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np

from kernport.errors import DTypeError, Unsupported

DType: TypeAlias = np.dtype[Any]

FLOAT32 = np.dtype(np.float32)


def as_dtype(name: Any) -> DType:
    """Like `np.dtype`, but knows "bfloat16" and accepts real numbers only."""
    if isinstance(name, str) and name == "bfloat16":
        try:
            import ml_dtypes  # noqa: F401  Registers the name.
        except ImportError:
            raise Unsupported("bfloat16 arrays need ml_dtypes, which is not installed") from None
    try:
        dtype: DType = np.dtype(name)
    except TypeError as error:
        raise DTypeError(f"{name!r} is not a dtype") from error
    if not is_real(dtype):
        raise DTypeError(f"{dtype} is not a type of real numbers")
    return dtype.newbyteorder("=")


@cache
def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


@cache
def is_real(dtype: DType) -> bool:
    return dtype.kind in "biu" or is_float(dtype)


@cache
def promote(*dtypes: DType) -> DType:
    """The dtype that holds all of these. float16 and bfloat16 meet in float32."""
    try:
        return np.result_type(*dtypes)
    except TypeError:
        return np.result_type(*map(widened, dtypes))


@cache
def floating(dtype: DType) -> DType:
    """The dtype of a floating-point function of such values, as `np.exp` would have it."""
    return dtype if is_float(dtype) else np.result_type(dtype, np.float16)


@cache
def widened(dtype: DType) -> DType:
    """The dtype in which such values are computed: narrow floats are stored, never summed."""
    return FLOAT32 if is_float(dtype) and dtype.itemsize < 4 else dtype


@cache
def precision(result: DType, *operands: DType) -> DType | None:
    """The floating-point dtype in which an elementwise call computes, if it has floats at all.

    Integers do not widen a floating-point result.
    """
    floats = [*filter(is_float, (result, *operands))]
    if not floats:
        return None
    return widened(promote(*floats) if is_float(result) else promote(result, *operands))


def summed(dtype: DType) -> DType:
    """The dtype of a sum of such values: small integers widen, as in NumPy."""
    return dtype if is_float(dtype) else np.ones(1, dtype).sum().dtype


def scaled(dtype: DType, factor: float) -> DType:
    """The dtype of such values times a Python number. A factor of 0 or 1 changes nothing."""
    return dtype if is_float(dtype) or factor in (0, 1) else np.result_type(dtype, factor)
