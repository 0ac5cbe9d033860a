"""Every tier, natively where this machine has it.

A tier that it lacks is compiled for real, and run with the same widths, tiles and packing but
with its multiplying instructions written out from Intel's definitions.
"""

import re
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

import kernport as kp
from kernport.conformance import TABLE, check_case
from kernport_x86.plugin import X86
from kernport_x86.tiers import TIERS
from tests.helpers import assembly_of
from tests.modelled import runnable

tiers = pytest.mark.parametrize("tier", TIERS.values(), ids=TIERS)


@pytest.mark.skipif(not X86().available, reason="this is no x86 with AVX2")
@tiers
@pytest.mark.parametrize(
    "step", [23, pytest.param(1, marks=pytest.mark.slow)], ids=["sample", "all"]
)
def test_the_tier_conforms(tier, step, monkeypatch):
    backend = X86(runnable(tier, monkeypatch))
    outcomes = [(case, check_case(backend, case)) for case in TABLE[::step]]
    assert [each for each in outcomes if each[1].status != "passed"] == []


@tiers
@pytest.mark.parametrize("format", ["q4_0", "q8_0", "iq4_xs", "f16"])
def test_products_compile_to_the_tier_s_own_instructions(tier, format):
    has_vnni = any("vnni" in feature for feature in tier.needs)
    integer = "vpdpbusd" if has_vnni else "vpmaddubsw" if format == "q4_0" else "vpmaddwd"
    wanted = r"vfmadd\d+ps" if format == "f16" else integer
    register = "zmm" if "512" in tier.name else "ymm"
    w, tier = (
        kp.Weights(format, (8, 256), bytes(8 * kp.FORMATS[format].row_bytes(256))),
        replace(tier, triple="x86_64-linux-gnu"),
    )
    for rows in 1, 40:
        text = assembly_of(X86(tier), kp.linear, np.ones((rows, 256), np.float32), w)
        assert re.search(rf"{wanted}\t.*{register}", text)
        assert "call" not in text.replace("callq\t*", "")
        if register == "ymm":
            assert not re.search(r"zmm|%k\d|[xy]mm(1[6-9]|[23]\d)|(?<!{vex}\t)vpdpbusd", text)


def test_two_bfloat16_operands_are_multiplied_in_pairs():
    tier, x = replace(TIERS["avx512bf16"], triple="x86_64-linux-gnu"), np.ones((20, 64), bfloat16)
    assert "vdpbf16ps" in assembly_of(X86(tier), kp.linear, x, x)
    assert "vdpbf16ps" not in assembly_of(X86(tier), kp.linear, x.astype(np.float32), x)
