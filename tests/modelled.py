"""x86 tiers that this machine lacks, with their multiplying instructions written out."""

from dataclasses import replace

from kernport_jit import compiler
from kernport_jit.language import add_pairs, bf16, i8, i16, i32, maximum, minimum, u8, u16
from kernport_jit.language.narrow import widen
from kernport_x86 import dots
from kernport_x86.tiers import TIERS


def by_definition(name, result, *operands):
    *sums, a, b = operands
    if "dpbf16ps" in name:
        return sums[0] + add_pairs(widen(a.view(u16), bf16) * widen(b.view(u16), bf16))
    if a.type.bits == 16:
        return add_pairs(a.to(i32) * b.to(i32))
    pairs = add_pairs(a.view(u8).to(i32) * b.view(i8).to(i32))
    if "vpdpbusd" in name:
        return sums[0] + add_pairs(pairs)
    return minimum(maximum(pairs, -32768), 32767).to(i16)


def runnable(tier, monkeypatch):
    """The tier, or else one with its widths, tiles and packing that needs only AVX2."""
    if all(map(compiler.host_features().get, tier.needs)):
        return tier
    monkeypatch.setattr(dots, "intrinsic", by_definition)

    class Modelled(type(tier)):
        dot, word_packing = staticmethod(tier.dot), staticmethod(tier.word_packing)
        lookup = staticmethod(TIERS["avx2"].lookup)

    return Modelled(**vars(replace(tier, features=TIERS["avx2"].features, vector_register=None)))
