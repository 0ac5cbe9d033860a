"""Logarithms and powers."""

from math import inf, nan

from kernport_jit.language.maths import (
    INFINITY_BITS,
    LN2,
    TINY,
    clamp,
    flip_sign,
    fma,
    minimum,
    patched,
    polynomial,
)
from kernport_jit.language.types import f32, f64, i32, i64, u32
from kernport_jit.language.values import Value, where

_SQRT_HALF_BITS, _TINY_BITS = 0x3F35_04F3, 0x0080_0000
_ROUNDER = 1.5 * 2**52 + 1023  # As `maths.ROUNDER`, with the bias of a float64's exponent.

# (ln(1 + f) - f) / f², minimax for 1 + f in [√½, √2].
_LOG = (
    *(0.087405376, -0.14309868, 0.14916763, -0.1657003),
    *(0.19962157, -0.25001785, 0.33333948, -0.4999999),
)
# log2(m) / s in powers of s², where s = (m - 1) / (m + 1), minimax for m in [√½, √2].
_LOG2 = 0.3407383985211, 0.4116722155602, 0.5770835945138, 0.9617966732839, 2.8853900817901
# 2ʳ, minimax for |r| <= 1/2. Its relative error is 2e-9.
_EXP2 = (
    0.0001535336062,
    0.0013398874866,
    0.0096184373664,
    0.0555033246969,
    0.2402264791350,
    0.6931472028560,
    1.0,
)


def log(x: Value) -> Value:
    return patched(_log(*_split(x)), _is_unusual(x), lambda: _log(*_split_any(x)))


def power(x: Value, y: Value) -> Value:
    """As C's `pow`. The logarithm is a float64, as the result magnifies its error a hundredfold."""
    a = abs(x)
    usual = _power(*_split(a), y)
    magnitude = patched(usual, _is_unusual(a), lambda: _power(*_split_any(a), y))
    special = (x.view(i32) < 0) | (magnitude != magnitude)
    return patched(magnitude, special, lambda: _special_power(x, y, magnitude))


def exp2_wide(x: Value) -> Value:
    """2ˣ in float64, good to a float32's digits. It overflows, but stops short of subnormals."""
    x = clamp(x, -500.0, 1024.0)
    shifted = x + _ROUNDER
    return polynomial(x - (shifted - _ROUNDER), _EXP2) * (shifted.view(i64) << 52).view(f64)


def _log(mantissa: Value, exponent: Value) -> Value:
    f = mantissa - 1.0
    return fma(exponent, LN2, fma(polynomial(f, _LOG) * f, f, f))


def _power(mantissa: Value, exponent: Value, y: Value) -> Value:
    m = mantissa.to(f64)
    s = (m - 1.0) / (m + 1.0)
    return exp2_wide(y.to(f64) * fma(s, polynomial(s * s, _LOG2), exponent.to(f64))).to(f32)


def _special_power(x: Value, y: Value, magnitude: Value) -> Value:
    """The power, given exp(y ln|x|), for a negative base or where that is NaN."""
    size = minimum(abs(y), 2.0**24)  # From here on, every float32 is even.
    whole = size.to(i32)
    signed = flip_sign(magnitude, x.view(i32) & whole << 31)
    fractional = where((x < 0.0) & (x > -inf), nan, magnitude)
    is_one = (y == 0.0) | (x == 1.0) | (x == -1.0) & (abs(y) == inf)
    return where(is_one, 1.0, where(whole.to(f32) == size, signed, fractional))


def _is_unusual(x: Value) -> Value:
    """Anything but a positive normal number."""
    return x.view(u32) - _TINY_BITS >= INFINITY_BITS - _TINY_BITS


def _split(x: Value) -> tuple[Value, Value]:
    """m in [√½, √2) and e, where a positive normal x is m 2ᵉ."""
    exponent = x.view(i32) - _SQRT_HALF_BITS >> 23
    return (x.view(i32) - (exponent << 23)).view(f32), exponent.to(f32)


def _split_any(x: Value) -> tuple[Value, Value]:
    """The same for an unusual x. Where its logarithm is not finite, that is the exponent."""
    # The bits of a subnormal count units of 2⁻¹⁴⁹.
    mantissa, exponent = _split(x.view(i32).to(f32))
    exponent = where(x == 0.0, -inf, where(x < TINY, exponent - 149.0, x))
    return mantissa, where(x < 0.0, nan, exponent)
