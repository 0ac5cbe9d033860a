"""The ways in which x86 multiplies narrow numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernport_jit import Dot
from kernport_jit.kernels.tiles import Sums
from kernport_jit.kernels.words import WordPacking
from kernport_jit.language import (
    Pointer,
    Span,
    Value,
    constant,
    i8,
    i16,
    i32,
    intrinsic,
    u16,
    zeros,
)

_PMADDWD = {256: "llvm.x86.avx2.pmadd.wd", 512: "llvm.x86.avx512.pmaddw.d.512"}
_PMADDUBSW = {256: "llvm.x86.avx2.pmadd.ub.sw", 512: "llvm.x86.avx512.pmaddubs.w.512"}
_DPBF16PS = "llvm.x86.avx512bf16.dpbf16ps.512"


def pmaddwd(a: Value, b: Value) -> Value:
    """Multiply signed words, and add neighbours into 32 bits."""
    return intrinsic(_PMADDWD[16 * a.lanes], i32.times(a.lanes // 2), a, b)


def pmaddubsw(unsigned: Value, signed: Value) -> Value:
    """Multiply bytes, and add neighbours into 16 bits, saturating."""
    return intrinsic(_PMADDUBSW[8 * signed.lanes], i16.times(signed.lanes // 2), unsigned, signed)


@dataclass(frozen=True)
class WordDot(Dot):
    """For 8-bit weights without VNNI, where a product of bytes could saturate."""

    def step(self, sums: Value, weights: Value, activations: Value) -> Value:
        return sums + pmaddwd(weights, activations)


@dataclass(frozen=True)
class ByteDot(Dot):
    """For narrow weights without VNNI. Sums stay in 16 bits for as long as they must fit."""

    bits: int

    depth, activation, unsigned = 4, i8, True

    def step(self, sums: Value, weights: Value, activations: Value) -> Value:
        return sums + pmaddubsw(weights, activations)

    def block(self, sums: Sums, panels: Sequence[Sequence[Value]], rows: Sequence[Pointer]) -> Sums:
        safe_steps = 32767 // (2 * (2**self.bits - 1) * 127)
        words = 2 * sums[0][0].lanes
        ones = constant(i16.times(words), 1)
        for first in range(0, len(panels[0]), safe_steps):
            short = super().block(
                [[zeros(words, i16)] * len(panels)] * len(rows),
                [panel[first : first + safe_steps] for panel in panels],
                [row + first * self.depth for row in rows],
            )
            sums = [
                [wide + pmaddwd(narrow, ones) for wide, narrow in zip(*pair, strict=True)]
                for pair in zip(sums, short, strict=True)
            ]
        return sums


@dataclass(frozen=True)
class VnniDot(Dot):
    """vpdpbusd adds four products of an unsigned and a signed byte to each lane."""

    depth, activation, unsigned = 4, i8, True

    def step(self, sums: Value, weights: Value, activations: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * sums.lanes}"  # AVX-VNNI shares the name.
        return intrinsic(name, sums.type, sums, weights, activations)


@dataclass(frozen=True)
class PairPacking(WordPacking):
    """vdpbf16ps adds two products of bfloat16 to each lane. It takes subnormals for zero."""

    @property
    def depth(self) -> int:
        return 2

    def values(self, row: Pointer, span: Span) -> Value:
        return row.view(u16)[span]

    def step(self, sums: Value, weights: Value, activations: Value) -> Value:
        return intrinsic(_DPBF16PS, sums.type, sums, weights, activations.view(i32))
