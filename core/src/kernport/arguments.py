"""The checks that operations share. What passes them is safe to hand to native code."""

import math
import operator
import sys
from numbers import Integral, Real
from typing import Any

import numpy as np

from kernport.devices import Array
from kernport.dtypes import DType, is_real, widened
from kernport.errors import DTypeError, InvalidArgument, OutOfRange, ShapeError
from kernport.exchange import to_array
from kernport.views import Shape, Symbolic, View

_LAYOUT = operator.attrgetter("shape", "strides", "dtype")


def as_array(name: str, value: Any) -> Array:
    """An aligned array of real numbers in the machine's byte order, copied only if need be.

    A read-only one is aligned only on its way to a backend: a graph may pack it where it lies.
    """
    if type(value) is not np.ndarray:
        if isinstance(value, View):
            if not is_real(value.dtype):
                raise DTypeError(f"{name} must hold real numbers, not {value.dtype}")
            return value
        if isinstance(value, Symbolic):
            return value.as_array(np.dtype(np.int64))
        refuse_masked(name, value)
        try:
            array = to_array(value)
        except (TypeError, ValueError, RuntimeError, BufferError) as error:
            raise DTypeError(f"{name} is not an array: {error}") from error
        if isinstance(array, View):
            return array
        if array.dtype == object:
            raise DTypeError(f"{name} must be an array of numbers, not {type(value).__name__}")
        value = array
    dtype = value.dtype
    if not is_real(dtype):
        raise DTypeError(f"{name} must hold real numbers, not {dtype}")
    if dtype.isnative and (value.flags.aligned or not value.flags.writeable):
        return value
    return value.astype(dtype.newbyteorder("="))


def refuse_masked(name: str, value: Any) -> None:
    """A masked array, however deep in lists, would lose its mask on the way to `np.asarray`."""
    if not (masked := sys.modules.get("numpy.ma")):  # There are none until it is imported.
        return
    if isinstance(value, masked.MaskedArray):
        raise DTypeError(f"{name} is a masked array; pass its `filled()` or `compressed()` values")
    if isinstance(value, (list, tuple)) and not {*map(type, value)} <= {bool, int, float}:
        for part in value:
            refuse_masked(name, part)


def as_integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise DTypeError(f"{name} must be an integer, not {value!r}") from None


def as_finite(name: str, value: Any) -> float:
    if type(value) is not float and not isinstance(value, Real):
        raise DTypeError(f"{name} must be a number, not {value!r}")
    if not math.isfinite(value):
        raise InvalidArgument(f"{name} must be finite, not {value}")
    return float(value)


def as_number(name: str, value: Any) -> float:
    """A Python number, which stays whole if it is so."""
    if not isinstance(value, Real):
        raise DTypeError(f"{name} must be a number, not {value!r}")
    if isinstance(value, int) and value.bit_length() > 1023:
        raise InvalidArgument(f"{name} is too large for a float")
    return int(value) if isinstance(value, Integral) and abs(int(value)) < 1 << 31 else float(value)


def as_flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool | np.integer):
        raise DTypeError(f"{name} must be True or False, not {type(value).__name__}")
    return bool(value)


def as_axis(axis: Any, shape: Shape) -> int:
    if not -len(shape) <= (number := as_integer("axis", axis)) < len(shape):
        raise ShapeError(f"shape {shape} has no axis {axis}")
    return number % len(shape)


def as_indices(name: str, value: Any, valid: range | slice) -> Array:
    """Integers within a range. Backends check again, since a replay brings new values.

    The ends of a slice, unlike those of a range, may be symbolic.
    """
    indices = as_array(name, value)
    if indices.dtype.kind not in "iu" and indices.size:
        raise DTypeError(f"{name} must hold integers, not {indices.dtype}")
    if isinstance(indices, np.ndarray):
        check_range(name, indices, valid)
    return indices


def check_range(name: str, indices: Array, valid: range | slice) -> None:
    for extreme in (indices.min(), indices.max()) if indices.size else ():
        if not valid.start <= int(extreme) < valid.stop:
            raise OutOfRange(f"{name} has {extreme}, outside {valid.start} to {valid.stop - 1}")


def check_axes(name: str, array: Any, *axes: str) -> None:
    """Require one dimension for each axis named; a leading "..." allows more."""
    ndim = len(array.shape)
    if ndim < len(axes) - 1 if axes[0] == "..." else ndim != len(axes):
        raise ShapeError(f"{name} must have shape ({', '.join(axes)}), not {array.shape}")


def broadcast(*shapes: Shape) -> Shape:
    """Unlike `np.broadcast_shapes`, it keeps symbolic sizes, and asks little about them."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if _is_plain_one(result[axis]):
                result[axis] = size
            elif not (_is_plain_one(size) or size == result[axis] or size == 1):
                if result[axis] != 1:
                    raise ShapeError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
                result[axis] = size
    return tuple(result)


def _is_plain_one(size: int) -> bool:
    return type(size) is int and size == 1


def check_broadcasts(name: str, shape: Shape, target: Shape) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ShapeError(f"{name} has shape {shape}, which does not broadcast to {target}")


def as_destination(out: Any) -> Array:
    """`out` as an array over the same memory."""
    if not isinstance(out, np.ndarray | View) and hasattr(out, "__dlpack__"):
        out = as_array("out", out)
    check_writable(out)
    return out


def check_writable(out: Any) -> None:
    if not isinstance(out, np.ndarray | View):
        raise DTypeError(f"out must be an array, not {type(out).__name__}")
    refuse_masked("out", out)
    if not (is_real(out.dtype) and out.dtype.isnative):
        raise DTypeError(f"out must hold real numbers in native byte order, not {out.dtype}")
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise InvalidArgument("out is read-only")


def check_out(out: Any, shape: Shape, dtype: DType) -> None:
    """A narrow float result may also be taken as the float32 in which it was computed."""
    if out.shape != shape:
        raise ShapeError(f"out has shape {out.shape}, but the result has shape {shape}")
    if out.dtype != dtype and out.dtype != widened(dtype):
        raise DTypeError(f"out has dtype {out.dtype}, but the result has dtype {dtype}")


def is_aligned(array: Array) -> bool:
    return isinstance(array, View) or array.flags.aligned


def is_dense(array: Array) -> bool:
    if isinstance(array, View):
        return array.contiguous
    return bool(array.flags.c_contiguous and array.flags.aligned)


def overlap(x: Any, out: Array) -> bool:
    if isinstance(out, View):
        return out.may_share_memory(x)
    return isinstance(x, np.ndarray) and np.may_share_memory(x, out)


def is_same(x: Array, out: Array) -> bool:
    """Whether two overlapping arrays are the same elements in the same order."""
    start = (lambda a: a.start) if isinstance(out, View) else (lambda a: a.ctypes.data)
    return x is out or all(of(x) == of(out) for of in (start, _LAYOUT))


def as_shaped(name: str, value: Any, shape: tuple[int, ...]) -> Array | None:
    """An optional array, such as a bias, that must have just this shape."""
    if value is not None and (value := as_array(name, value)).shape != shape:
        raise ShapeError(f"{name} has shape {value.shape}, but the result needs {shape}")
    return value
