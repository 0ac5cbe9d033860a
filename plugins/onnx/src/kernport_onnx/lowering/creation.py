"""Operators that make tensors from sizes."""

import math
from typing import Any

import numpy as np

import kernport as kp
from kernport import Array
from kernport.dtypes import is_float, widened
from kernport_graph import Size, arange
from kernport_onnx.lowering.arrays import constant, full, scalar
from kernport_onnx.lowering.registry import decline_if, lowers, need_values
from kernport_onnx.values import is_numeric

_ZERO = constant(0, np.float32)


@lowers("ConstantOfShape", static="shape")
def constant_of_shape(shape: list[int], *, value: Array = _ZERO) -> Array:
    if not is_numeric(value.dtype):
        need_values()
    if any(size < 0 for size in shape):
        raise kp.ShapeError(f"{shape} is no shape")
    return full(shape, value.reshape(()), value.dtype)


@lowers("Range", static="start limit delta")
def count(start: Any, limit: Any, delta: Any, *, dtypes: list[Any], stash_type: int = 1) -> Array:
    start, limit, delta = map(scalar, (start, limit, delta))
    if not is_float(dtype := dtypes[0]):
        return arange(start, limit, int(delta), dtype)
    if type(limit) is Size and all(float(each).is_integer() for each in (start, delta)):
        return arange(int(start), limit, int(delta), dtype)
    decline_if(stash_type != 1)
    steps = np.arange(max(math.ceil((limit - start) / delta), 0), dtype=widened(dtype))
    return constant(steps * delta + start, dtype)
