"""Conversions between float32 and the bits of the 16-bit floats."""

from kernport_jit.language.context import target
from kernport_jit.language.types import Type, bf16, f16, f32, i32, u16, u32
from kernport_jit.language.values import Value, where

_INFINITY = 0x7F80_0000
_EXPONENT_GAP = (127 - 15) << 23
_SMALLEST_NORMAL_HALF = (127 - 14) << 23
_BEYOND_HALF = (127 + 16) << 23


def widen(bits: Value, stored: Type) -> Value:
    if stored == bf16:
        return (bits.to(u32) << 16).view(f32)
    if target().converts_halves:
        return bits.view(f16).to(f32)
    wide = bits.to(i32)
    magnitude = wide & 0x7FFF
    finite = (magnitude << 13) + _EXPONENT_GAP
    normal = where(magnitude >= 0x7C00, finite | _INFINITY, finite)
    subnormal = (magnitude.to(f32) * 2.0**-24).view(i32)
    return (where(magnitude < 0x0400, subnormal, normal) | (wide ^ magnitude) << 16).view(f32)


def narrow(x: Value, stored: Type) -> Value:
    """Rounds to nearest, ties to even."""
    if stored == f16 and target().converts_halves:
        return x.to(f16).view(u16)
    bits = x.view(u32)
    magnitude = bits & 0x7FFF_FFFF
    if stored == bf16:
        return where(magnitude > _INFINITY, bits >> 16 | 0x40, _round_off(bits, 16)).to(u16)
    # Floats from 0.5 to 1 lie as far apart as subnormal halves, so the addition rounds for us.
    subnormal = (magnitude.view(f32) + 0.5).view(u32) & 0x7FF
    normal = _round_off(magnitude - _EXPONENT_GAP, 13)
    half = where(magnitude < _SMALLEST_NORMAL_HALF, subnormal, normal)
    half = where(magnitude > _INFINITY, 0x7E00, where(magnitude >= _BEYOND_HALF, 0x7C00, half))
    return (half | (bits ^ magnitude) >> 16).to(u16)


def _round_off(bits: Value, count: int) -> Value:
    odd = bits >> count & 1
    return (bits + ((1 << count - 1) - 1) + odd) >> count
