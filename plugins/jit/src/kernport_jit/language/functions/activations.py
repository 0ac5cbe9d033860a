"""The smooth activations. They keep their relative accuracy all the way down the negative tail.

Arguments are capped where the positive tail has settled, so that it computes no subnormals.
"""

from math import pi, sqrt

from kernport_jit.language.functions.powers import exp2_wide
from kernport_jit.language.maths import (
    LOG2_E,
    Exponential,
    clamp,
    exp,
    fma,
    maximum,
    minimum,
    patched,
    polynomial,
)
from kernport_jit.language.types import f32, f64, i32
from kernport_jit.language.values import Value, where

_SETTLED = 20.0

# (ln(1 + e) - e) / e², minimax for e in [0, 1].
_LOG1P = (
    *(0.0053654225, -0.0300683, 0.07920883, -0.13754188),
    *(0.19153848, -0.24857217, 0.3332133, -0.49999648),
)
# (ln((a + 2) Φ(-a)) + a² / 2) / u in powers of u - 1/2, where u = a / (a + 2).
# Minimax for a in [0, 14.5].
_NORMAL_TAIL = (
    *(0.18514518, 0.29951277, 0.020581314, -0.27821913, -0.22652407),
    *(0.0790769, 0.2955232, 0.1387506, -0.3838894, -0.79377997),
)


def sigmoid(x: Value) -> Value:
    return patched(1.0 / _one_plus_decay(x), x < -87.0, lambda: exp(x))


def silu(x: Value) -> Value:
    return patched(x / _one_plus_decay(x), x < -87.0, lambda: _gated(x, x.to(f64) * -LOG2_E))


def softplus(x: Value) -> Value:
    e = exp(-abs(minimum(_SETTLED, x)))
    return maximum(x, 0.0) + fma(polynomial(e, _LOG1P) * e, e, e)


def gelu(x: Value) -> Value:
    """x Φ(x), as max(x, 0) - a Φ(-a), where a = |x|."""
    a = abs(clamp(x, -14.5, 6.0))
    ratio = a / (a + 2.0)
    # The square of twelve bits is exact. Rounding all of a² would cost up to 100 ULP.
    head = (a.view(i32) & -(2**12)).view(f32)
    half = head * -0.5
    rest = fma(ratio, polynomial(ratio - 0.5, _NORMAL_TAIL), (a - head) * fma(a, -0.5, half))
    parts = Exponential(head * half, rest)
    tail = parts.scale(fma(ratio, parts.excess, ratio))
    return fma(x, where(x > 0.0, 1.0, 0.0), -tail)


def gelu_tanh(x: Value) -> Value:
    """x (1 + tanh(z)) / 2, which is x sigmoid(2 z), where z = √(2 / π) (x + 0.044715 x³)."""
    wide, slope = x.to(f64), -2 * sqrt(2 / pi) * LOG2_E
    return _gated(x, wide * fma(wide * wide, 0.044715 * slope, slope))


def _one_plus_decay(x: Value) -> Value:
    """1 + exp(-x), for x >= -87."""
    parts = Exponential(-minimum(_SETTLED, x))
    return fma(parts.fraction, parts.power, 1.0)


def _gated(x: Value, exponent: Value) -> Value:
    """x / (1 + 2 ** exponent), in float64."""
    return (x.to(f64) / (1.0 + exp2_wide(exponent))).to(f32)
