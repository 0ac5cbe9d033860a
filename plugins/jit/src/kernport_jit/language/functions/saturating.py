"""Odd functions that level off at 1. Both rest on exp(x) - 1, which keeps its digits near zero."""

from kernport_jit.language.maths import Exponential, flip_sign, fma, minimum, polynomial
from kernport_jit.language.values import Value

# 1 + ln(erfc(a)) / a, minimax for the relative error of erf with a in [0, 4].
_ERF = (
    *(-4.0379728e-05, 0.00037881586, -0.0012461678, -0.00021262355),
    *(0.01932603, -0.10281569, -0.63661635, -0.12837921),
)


def tanh(x: Value) -> Value:
    grown = _expm1(2.0 * minimum(10.0, abs(x)))
    return flip_sign(grown / (grown + 2.0), x)


def erf(x: Value) -> Value:
    a = minimum(4.0, abs(x))
    return flip_sign(abs(_expm1(fma(a, polynomial(a, _ERF), -a))), x)


def _expm1(x: Value) -> Value:
    """For |x| <= 87."""
    parts = Exponential(x)
    return fma(parts.power, parts.excess, parts.power - 1.0)
