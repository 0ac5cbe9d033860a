"""Evaluates an `Expression` in a kernel. Its steps are constants, so the compiler unrolls them."""

import math
from typing import Any

import triton.language as tl

from kernport_gpu.kernels.common import INFINITY, Const, Tensor, Tuple, at_compile_time, jit
from kernport_gpu.steps import Formula

_NAN = tl.constexpr(math.nan)


@at_compile_time
def _count(formula: Formula) -> int:
    return len(formula.steps)


@at_compile_time
def _part(formula: Formula, step: int, part: int) -> Any:
    return formula.steps[step][part]


@jit
def evaluate(formula: Const, constants: Tuple, values: Tuple) -> Tensor:
    """The inputs all have the type to work in."""
    for at in tl.static_range(_count(formula)):
        if _part(formula, at, 0) == "constant":
            value = tl.full(values[0].shape, constants[_part(formula, at, 1)], tl.float32)
        else:
            x, y = values[_part(formula, at, 1)], values[_part(formula, at, 2)]
            value = apply(_part(formula, at, 0), x, y, values[_part(formula, at, 3)]).to(x.dtype)
        values += (value,)
    return values[-1]


@jit
def apply(name: Const, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    if name == "add":
        x += y
    elif name == "subtract":
        x -= y
    elif name == "multiply":
        x *= y
    elif name == "divide":
        x = tl.div_rn(x, y)
    elif name == "power":
        x = power(x, y)
    elif name == "minimum":
        x = tl.where((x < y) | (x != x), x, y)
    elif name == "maximum":
        x = tl.where((x > y) | (x != x), x, y)
    elif name == "where":
        x = tl.where(x != 0, y, z)
    elif name == "less":
        x = x < y
    elif name == "less_equal":
        x = x <= y
    elif name == "greater":
        x = x > y
    elif name == "greater_equal":
        x = x >= y
    elif name == "equal":
        x = x == y
    elif name == "not_equal":
        x = x != y
    else:
        x = apply_unary(name, x)
    return x


@jit
def apply_unary(name: Const, x: Tensor) -> Tensor:
    if name == "negative":
        x = x * -1.0 if x.dtype.is_floating() else -x
    elif name == "absolute":
        x = tl.abs(x)
    elif name == "reciprocal":
        x = tl.div_rn(tl.full(x.shape, 1, tl.float32), x)
    elif name == "rint":
        x = rint(x)
    elif name == "floor":
        x = tl.floor(x)
    elif name == "sqrt":
        x = tl.sqrt_rn(x)
    elif name == "exp":
        x = tl.exp(x)
    elif name == "log":
        x = tl.log(x)
    elif name == "sin":
        x = tl.sin(x)
    elif name == "cos":
        x = tl.cos(x)
    elif name == "tanh":
        x = tanh(x)
    elif name == "erf":
        x = tl.erf(x)
    elif name == "sigmoid":
        x = sigmoid(x)
    elif name == "softplus":
        x = softplus(x)
    elif name == "silu":
        x *= sigmoid(x)
    elif name == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif name == "gelu_tanh":
        x *= sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        tl.static_assert(name == "same")
    return x


@jit
def with_sign(size: Tensor, x: Tensor) -> Tensor:
    return tl.where(x.to(tl.int32, bitcast=True) < 0, size * -1.0, size)


@jit
def rint(x: Tensor) -> Tensor:
    """From 2**23 on, float32 has no fraction, so the sum rounds to even."""
    size = tl.abs(x)
    return with_sign(tl.where(size < 8388608.0, size + 8388608.0 - 8388608.0, size), x)


@jit
def sigmoid(x: Tensor) -> Tensor:
    small = tl.exp(-tl.abs(x))
    return tl.where(x < 0, small, 1.0) / (1 + small)


@jit
def softplus(x: Tensor) -> Tensor:
    """The quotient restores what `1 + small` rounds away."""
    small = tl.exp(-tl.abs(x))
    kept = (1 + small) - 1
    return tl.maximum(x, 0.0) + tl.where(kept == 0, small, tl.log(1 + small) * small / kept)


@jit
def tanh(x: Tensor) -> Tensor:
    """Near zero the exponential form cancels, and the Taylor series takes over."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315)))
    return tl.where(square < 0.04, series, with_sign(1 - 2 / (tl.exp(2 * tl.abs(x)) + 1), x))


@jit
def power(x: Tensor, y: Tensor) -> Tensor:
    """By way of float64, so that a power that float32 can hold comes out exactly."""
    size = tl.exp(tl.log(tl.abs(x).to(tl.float64)) * y.to(tl.float64)).to(tl.float32)
    size = tl.where((y == 0) | (x == 1) | ((x == -1) & (y == y)), 1.0, size)
    whole = tl.floor(y) == y
    signed = tl.where(whole & (tl.floor(y * 0.5) != y * 0.5), with_sign(size, x), size)
    return tl.where((x < 0) & (x > -INFINITY) & ~whole, _NAN, signed)
