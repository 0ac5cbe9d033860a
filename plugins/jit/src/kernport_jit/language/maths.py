"""Functions of each lane, built from what every target has, so that no kernel calls a library."""

import math
from collections.abc import Callable, Sequence

from kernport_jit.language.context import lowering
from kernport_jit.language.types import boolean, f32, i32
from kernport_jit.language.values import Operand, Value, Var, unify, where

LOWEST = -3.4028234663852886e38
TINY = 2.0**-126
INFINITY_BITS, SIGN_BIT = 0x7F80_0000, -(2**31)
LN2, LOG2_E = 0.6931471805599453, 1.4426950408889634

# A float32 this large has no fraction bits left: adding it rounds, and its low bits are the result.
ROUNDER = 1.5 * 2**23
ROUNDER_BITS = 0x4B40_0000

_LN2_HIGH = 45426 / 65536  # Short enough that its product with any exponent is exact.
_LN2_LOW = LN2 - _LN2_HIGH
# (exp(r) - 1 - r) / r², minimax for |r| <= ln(2) / 2. Its own error is 0.05 ULP.
_EXP_CURVE = 0.0013814467, 0.008368781, 0.041668393, 0.1666652, 0.49999994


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


def any_lane(mask: Value) -> Value:
    """Whether the mask holds anywhere, as a scalar."""
    return mask if mask.lanes == 1 else Value(boolean, lowering().any_lane(mask.node))


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def ceil_div(count: Value, size: Operand) -> Value:
    return (count + (size - 1)) // size


def round_to_int(x: Value) -> Value:
    """The nearest i32, ties to even, for magnitudes below 2²²."""
    return (x + ROUNDER).view(i32) - ROUNDER_BITS


def rint(x: Value) -> Value:
    """The nearest whole number, ties to even."""
    size = abs(x)
    return flip_sign(where(size < 2.0**23, size + 2.0**23 - 2.0**23, size), x)


def floor(x: Value) -> Value:
    nearest = rint(x)
    return where(nearest > x, nearest - 1.0, nearest)


def clamp(x: Value, low: float, high: float) -> Value:
    """NaN stays NaN."""
    return minimum(high, maximum(low, x))


def flip_sign(x: Value, bits: Value) -> Value:
    """A float32, negated in the lanes where the top one of some 32 bits is set."""
    return (x.view(i32) ^ bits.view(i32) & SIGN_BIT).view(f32)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule. The highest power comes first."""
    total = fma(x, *coefficients[:2])
    for coefficient in coefficients[2:]:
        total = fma(total, x, coefficient)
    return total


def patched(usual: Value, mask: Value, rare: Callable[[], Value]) -> Value:
    """`where(mask, rare(), usual)`, at the cost of only a test when no lane needs it."""
    result = Var(usual)
    with lowering().when(any_lane(mask).node, rare=True):
        result.value = where(mask, rare(), usual)
    return result.value


class Exponential:
    """exp(x + low) as 2ⁿ exp(r), where |r| <= ln(2) / 2. The sum is never rounded."""

    def __init__(self, x: Value, low: Value | None = None) -> None:
        rounder = ROUNDER + 127  # Leaves n with the bias that `power` needs.
        shifted = fma(x if low is None else x + low, LOG2_E, rounder)
        n = shifted - rounder
        r = fma(n, -_LN2_HIGH, x)
        self._r = fma(n, -_LN2_LOW, r) if low is None else r + fma(n, -_LN2_LOW, low)
        self._curve = polynomial(self._r, _EXP_CURVE)
        self._biased = shifted.view(i32)

    @property
    def fraction(self) -> Value:
        """exp(r)."""
        return fma(fma(self._curve, self._r, 1.0), self._r, 1.0)

    @property
    def excess(self) -> Value:
        """exp(r) - 1."""
        return fma(self._curve * self._r, self._r, self._r)

    @property
    def power(self) -> Value:
        """2ⁿ, for n from -126 to 127."""
        return (self._biased << 23).view(f32)

    def scale(self, x: Value) -> Value:
        """2ⁿ x, for twice that range of n: two factors reach the subnormals and infinity."""
        both = self._biased + 127
        first = both << 22 & INFINITY_BITS
        return x * first.view(f32) * ((both << 23) - first).view(f32)


def exp(x: Value) -> Value:
    parts = Exponential(clamp(x, -104.0, 89.0))
    return parts.scale(parts.fraction)


def exp_of_negative(x: Value) -> Value:
    """A cheaper `exp` for x <= 0, as in softmax. Results that would be subnormal are zero."""
    parts = Exponential(x)
    return where(x < -87.0, 0.0, parts.fraction * parts.power)
