"""Functions of each lane, built from what every target has, so that no kernel calls a library."""

from kernport_jit.language.context import lowering
from kernport_jit.language.types import f32, i32
from kernport_jit.language.values import Operand, Value, unify, where

LOWEST = -3.4028234663852886e38
TINY = 2.0**-126

# A float32 this large has no fraction bits left: adding it rounds, and its low bits are the result.
ROUNDER = 1.5 * 2**23
ROUNDER_BITS = 0x4B40_0000

_LOG2_E = 1.4426950408889634
_LN2_HIGH = 45426 / 65536  # Short enough that its product with any exponent is exact.
_LN2_LOW = 0.6931471805599453 - _LN2_HIGH
# Minimax for |r| <= ln(2) / 2, highest power first. Its own error is 0.05 ULP.
_EXP_POLYNOMIAL = 0.0013814467, 0.008368781, 0.041668393, 0.1666652, 0.49999994, 1.0, 1.0


def _generic(name: str, *operands: Operand) -> Value:
    values = unify(*operands)
    type = values[0].type
    return Value(type, lowering().generic(name, type, [value.node for value in values]))


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a * b + c, rounded once where the target can."""
    return _generic("fmuladd", a, b, c)


def sqrt(x: Value) -> Value:
    return _generic("sqrt", x)


def maximum(a: Operand, b: Operand) -> Value:
    """The larger, or `b` if either is NaN."""
    a, b = unify(a, b)
    return where(a > b, a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller, or `b` if either is NaN."""
    a, b = unify(a, b)
    return where(a < b, a, b)


def ceil_div(count: Value, size: Operand) -> Value:
    return (count + (size - 1)) // size


def round_to_int(x: Value) -> Value:
    """The nearest i32, ties to even, for magnitudes below 2²²."""
    return (x + ROUNDER).view(i32) - ROUNDER_BITS


def exp(x: Value) -> Value:
    fraction, exponent = _exp_parts(minimum(89.0, maximum(-104.0, x)))
    # Two factors reach the subnormals and infinity, which one float's exponent cannot.
    half = exponent >> 1
    return fraction * _power_of_two(half) * _power_of_two(exponent - half)


def exp_of_negative(x: Value) -> Value:
    """A cheaper `exp` for x <= 0, as in softmax. Results that would be subnormal are zero."""
    fraction, exponent = _exp_parts(x)
    return where(x < -87.0, 0.0, fraction * _power_of_two(exponent))


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """exp(r) and n, where x = r + n ln(2)."""
    shifted = fma(x, _LOG2_E, ROUNDER)
    n = shifted - ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    fraction = fma(r, *_EXP_POLYNOMIAL[:2])
    for coefficient in _EXP_POLYNOMIAL[2:]:
        fraction = fma(fraction, r, coefficient)
    return fraction, shifted.view(i32) - ROUNDER_BITS


def _power_of_two(exponent: Value) -> Value:
    return (exponent + 127 << 23).view(f32)
