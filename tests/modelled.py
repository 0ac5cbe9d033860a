"""x86 tiers that this machine lacks, with their multiplying instructions written out."""

from dataclasses import replace
from importlib import import_module

from kernport_jit import compiler
from kernport_x86 import dots
from kernport_x86.tiers import TIERS


def runnable(tier, monkeypatch):
    """The tier, or else one with its widths, tiles and packing that needs only AVX2."""
    if all(map(compiler.host_features().get, tier.needs)):
        return tier
    monkeypatch.setattr(
        dots, "intrinsic", import_module("tests.plugin-x86.test_tiers").by_definition
    )

    class Modelled(type(tier)):
        dot, word_packing = staticmethod(tier.dot), staticmethod(tier.word_packing)
        lookup = staticmethod(TIERS["avx2"].lookup)

    return Modelled(**vars(replace(tier, features=TIERS["avx2"].features, vector_register=None)))
