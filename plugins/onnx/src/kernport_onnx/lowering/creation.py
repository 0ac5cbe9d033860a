"""Operators that make tensors from sizes."""

import math
from typing import Any

import numpy as np

import kernport as kp
from kernport import Array
from kernport.dtypes import is_float, is_real, widened
from kernport_onnx.lowering.arrays import along, as_type, constant, full, iota, scalar
from kernport_onnx.lowering.registry import decline_if, lowers

_ZERO = constant(0, np.float32)


@lowers("ConstantOfShape", static="shape")
def constant_of_shape(shape: list[int], *, value: Array = _ZERO) -> Array:
    decline_if(not is_real(value.dtype))
    if any(size < 0 for size in shape):
        raise kp.ShapeError(f"{shape} is no shape")
    return full(shape, value.reshape(()), value.dtype)


@lowers("Range", static="start limit delta")
def count(start: Any, limit: Any, delta: Any, *, dtypes: list[Any], stash_type: int = 1) -> Array:
    start, limit, delta = map(scalar, (start, limit, delta))
    if is_float(dtype := dtypes[0]):
        decline_if(stash_type != 1)
        steps = iota(max(math.ceil((limit - start) / delta), 0), widened(dtype))
        return as_type(kp.add(kp.multiply(steps, delta), start), dtype)
    if type(start) is int and type(limit) is int:
        return constant(np.arange(start, limit, int(delta)), dtype)
    if delta > 0 and start >= 0 and limit >= 0:
        return along(iota(limit, dtype), 0, slice(start, None, int(delta)))
    return constant(np.arange(int(start), int(limit), int(delta)), dtype)
