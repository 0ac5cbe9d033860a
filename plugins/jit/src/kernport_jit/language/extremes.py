"""The larger and the smaller of floats, as NumPy has them."""

from kernport_jit.language.values import Operand, Value, unify, where


def largest(a: Operand, b: Operand) -> Value:
    """The larger, or NaN if either is."""
    a, b = unify(a, b)
    return where(a != a, a, where(a > b, a, b))


def smallest(a: Operand, b: Operand) -> Value:
    """The smaller, or NaN if either is."""
    a, b = unify(a, b)
    return where(a != a, a, where(a < b, a, b))
