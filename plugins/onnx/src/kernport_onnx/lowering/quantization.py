"""Operators on small integers and narrow floats that stand for real numbers."""

from typing import Any

import numpy as np

import kernport as kp
from kernport import Array, Expression
from kernport.arguments import as_axis
from kernport.dtypes import FLOAT32, DType, is_float
from kernport_onnx.lowering.arrays import as_type, constant, on_axis, take
from kernport_onnx.lowering.casts import converted
from kernport_onnx.lowering.elementwise import clamped, where
from kernport_onnx.lowering.products import as_matrices
from kernport_onnx.lowering.registry import decline_if, lowers, need_values
from kernport_onnx.messages import dtype_of
from kernport_onnx.values import is_numeric

X, Y, Z = map(Expression.input, range(3))


def quantized(x: Array, scale: Array, zero: Array, dtype: DType) -> Array:
    formula = clamped(Expression("rint", X / Y) + Z, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return kp.cast(kp.elementwise(formula, x, scale, as_type(zero, FLOAT32)), dtype)


def _spread(parameter: Array, x: Array, axis: int, block_size: int) -> Array:
    """A scale or a zero point: one for all, for each place on an axis, or for each block."""
    if parameter.size == 1:
        return parameter.reshape(())
    if not block_size:
        return on_axis(parameter, as_axis(axis, x.shape), x.ndim)
    blocks = np.arange(int(x.shape[axis])) // block_size
    return take(parameter, constant(blocks, np.int64), axis)


@lowers("QuantizeLinear", takes="tensors")
def quantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    zero = (
        constant(0, dtype_of(output_dtype) if output_dtype else np.uint8) if zero is None else zero
    )
    dtype, division = zero.dtype, dtype_of(precision) if precision else _precision(scale.dtype)
    if not is_numeric(dtype):
        need_values()
    x = as_type(x, division)
    scale = _spread(converted(scale, division), x, axis, block_size)
    zero = _spread(converted(zero, FLOAT32), x, axis, block_size)
    if division != FLOAT32:  # The quotient is rounded to that precision first.
        x, scale = kp.cast(kp.divide(x, scale), FLOAT32), constant(1, FLOAT32)
    if is_numeric(dtype):
        return quantized(x, scale, zero, dtype)
    from onnx.numpy_helper import saturate_cast

    if "int" in dtype.name:
        return saturate_cast(np.asarray(kp.add(kp.rint(kp.divide(x, scale)), zero)), dtype)
    return converted(np.asarray(kp.add(kp.divide(x, scale), zero)), dtype, saturate)


def _precision(dtype: DType) -> DType:
    return dtype if is_numeric(dtype) and is_float(dtype) else FLOAT32


@lowers("DequantizeLinear", takes="tensors")
def dequantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    dtype = dtype_of(output_dtype) if output_dtype else _precision(scale.dtype)
    steps = converted(x, FLOAT32)
    if zero is not None:
        steps = kp.subtract(steps, _spread(converted(zero, FLOAT32), x, axis, block_size))
    scale = _spread(converted(scale, _precision(scale.dtype)), x, axis, block_size)
    return as_type(kp.multiply(steps, scale), dtype)


@lowers("DynamicQuantizeLinear")
def quantize_dynamically(x: Array) -> tuple[Array, Array, Array]:
    decline_if(x.size == 0)
    low, high = kp.minimum(kp.min(x), 0), kp.maximum(kp.max(x), 0)
    scale = kp.elementwise(where(Expression("equal", X, Y), 1, (Y - X) / 255), low, high)
    zero = kp.elementwise(Expression("rint", clamped(-X / Y, 0, 255)), low, scale)
    return quantized(x, scale, zero, np.dtype(np.uint8)), scale, kp.cast(zero, np.uint8)


@lowers("MatMulInteger")
def integer_matmul(a: Array, b: Array, a_zero: Any = None, b_zero: Any = None) -> Array:
    """(a - p)(b - q) is ab - p Σb - q Σ(a - p), so the product itself stays in 8 bits."""
    if a.ndim == 1 or b.ndim == 1:
        return as_matrices(lambda a, b: integer_matmul(a, b, a_zero, b_zero), a, b)
    (a, p), (b, q) = _signed(a, _by_row(a_zero)), _signed(b, b_zero)
    result = kp.gemm(a, b)
    if p is not None:
        result = kp.subtract(result, kp.multiply(p, _sums(b, -2)))
    if q is not None:
        rows = _sums(a, -1)
        rows = rows if p is None else kp.subtract(rows, kp.multiply(p, int(a.shape[-1])))
        result = kp.subtract(result, kp.multiply(rows, q))
    return result


@lowers("QLinearMatMul")
def quantized_matmul(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    scale: Array,
    zero: Array,
) -> Array:
    step = kp.multiply(as_type(_by_row(a_scale), FLOAT32), as_type(b_scale, FLOAT32))

    def multiply(a: Array, b: Array) -> Array:
        y = kp.multiply(kp.cast(integer_matmul(a, b, a_zero, b_zero), FLOAT32), step)
        return quantized(y, as_type(scale, FLOAT32), zero, zero.dtype)

    return as_matrices(multiply, a, b)


def _by_row(parameter: Any) -> Any:
    return parameter[:, None] if parameter is not None and parameter.ndim == 1 else parameter


def _signed(x: Array, zero: Array | None) -> tuple[Array, Array | None]:
    """x as int8, and its zero point as int32, unless that is known to be 0."""
    shift = 128 * (x.dtype == np.uint8)
    if shift:
        x = kp.cast(kp.subtract(x, shift), np.int8)
    zero = constant(0, np.int32) if zero is None else zero
    if isinstance(zero, np.ndarray):
        return x, None if (zero == shift).all() else constant(zero.astype(int) - shift, np.int32)
    return x, kp.subtract(kp.cast(zero, np.int32), shift)


def _sums(x: Array, axis: int) -> Array:
    if isinstance(x, np.ndarray):
        return constant(x.sum(axis, np.int32, keepdims=True), np.int32)
    ones = constant(np.ones((int(x.shape[axis]), 1)), np.int8)
    return kp.gemm(x, ones) if axis == -1 else kp.gemm(ones.T, x)
