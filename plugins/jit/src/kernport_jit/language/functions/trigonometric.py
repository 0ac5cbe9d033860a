"""Sine and cosine. Each is ±sin(r), where r is the distance from its nearest zero."""

from math import pi

from kernport_jit.language.maths import ROUNDER, flip_sign, fma, patched, polynomial
from kernport_jit.language.types import f32, f64, i32, i64
from kernport_jit.language.values import Value, constant, where

# These sum to π. All but the last are so short that, up to `_NEAR`, their multiples are exact.
_PI_PIECES = 3217 * 2.0**-10, -37 * 2.0**-22, -3004 * 2.0**-35, 5.1266883e-12
_NEAR = 6400.0

# 2 / π in fixed point, cut into pieces whose products with a float32 are exact in float64.
_TWO_OVER_PI, _BITS, _PIECE = 0x28_BE60_DB93_9105_4A7F_09D5_F47D_4D37_7036_D8A5_664F_10E4, 182, 26
_TWO_OVER_PI_PIECES = [
    (_TWO_OVER_PI >> _BITS - end) % 2**_PIECE / 2**end for end in range(_PIECE, _BITS + 1, _PIECE)
]
_ROUNDER = 1.5 * 2**52

# (sin(r) - r) / r³ in powers of r², minimax for |r| <= π / 2 + 0.002.
_SIN = 2.6058062e-06, -0.0001980967, 0.008333068, -0.1666666


def sin(x: Value) -> Value:
    return flip_sign(_sine(abs(x), 0), x)


def cos(x: Value) -> Value:
    return _sine(abs(x), 1)


def _sine(a: Value, phase: int) -> Value:
    """sin(a + phase π / 2), for a >= 0."""
    r = patched(_reduce_near(a, phase), a > _NEAR, lambda: _reduce_far(a, phase))
    square = r * r
    return fma(polynomial(square, _SIN) * square, r, r)


def _reduce_near(a: Value, phase: int) -> Value:
    """The angle in [-π / 2, π / 2] that has the same sine, by Cody and Waite's method."""
    shifted = fma(a, 1 / pi, phase / 2) + ROUNDER if phase else fma(a, 1 / pi, ROUNDER)
    half_turns = shifted - ROUNDER - phase / 2
    for piece in _PI_PIECES:
        a = fma(half_turns, -piece, a)
    return flip_sign(a, shifted.view(i32) << 31)


def _reduce_far(a: Value, phase: int) -> Value:
    """The same for any size, by Payne and Hanek's: whole quarter turns are shed piece by piece."""
    wide = a.to(f64)
    fraction = wide * 0.0  # NaN for infinity.
    quarters = constant(i64.times(a.lanes), phase)
    for piece in _TWO_OVER_PI_PIECES:
        product = wide * piece
        # It has 50 bits, so one too large to round is a whole number of turns.
        fraction += where(product < 2.0**51, product, 0.0)
        shifted = fraction + _ROUNDER
        fraction -= shifted - _ROUNDER
        quarters += shifted.view(i64)
    folded = where(quarters & 1 == 0, fraction, 1.0 - abs(fraction))
    return flip_sign((folded * (pi / 2)).to(f32), quarters.to(i32) << 30)
