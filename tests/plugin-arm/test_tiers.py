"""What each tier compiles to. test_emulated.py runs it."""

import re
from dataclasses import replace

import numpy as np
import pytest

import kernport as kp
from kernport_arm.plugin import Arm
from kernport_arm.tiers import TIERS
from kernport_jit.library import symbol
from kernport_jit.runtime.scheduler import run
from tests.helpers import assembly_of, normal

LANE_SDOT, SVE_SDOT = r"sdot\tv.*\.4b\[3\]", r"sdot\tz"

#: How a tier multiplies integers for one row, and for many.
INSTRUCTIONS = {
    "neon": ("smlal", "smlal"),
    "dotprod": (LANE_SDOT, LANE_SDOT),
    "i8mm": (r"sdot\tv", r"smmla\tv"),
    "sve256": (SVE_SDOT, SVE_SDOT),
    "svei8mm512": (SVE_SDOT, r"smmla\tz"),
}


def assembly(tier, function, *arguments, triple="aarch64-linux-gnu"):
    return assembly_of(Arm(replace(TIERS[tier], triple=triple)), function, *arguments)


def product(tier, format, rows, **options):
    w = kp.quantize(normal(8, 64), format)
    return assembly(tier, kp.linear, normal(rows, 64), w, **options)


@pytest.mark.parametrize("tier", INSTRUCTIONS)
@pytest.mark.parametrize("format", ["q4_0", "q8_0"])
def test_quantized_products_compile_to_the_tier_s_own_instructions(tier, format):
    for rows, wanted in zip((1, 20), INSTRUCTIONS[tier], strict=True):
        text = product(tier, format, rows)
        assert re.search(wanted, text)
        assert "\tbl\t" not in text
        assert bool(re.search(r"\tz\d", text)) == tier.startswith("sve")


@pytest.mark.parametrize(
    ("tier", "wanted"), [("neon", r"fmla\tv.*\.s\[3\]"), ("sve512", r"fmla\tz\d+\.s")]
)
def test_float16_weights_are_summed_in_float32(tier, wanted):
    text = product(tier, "f16", 20)
    assert re.search(wanted, text)
    assert not re.search(r"fm(la|ad)\t\w+\.8?h", text)


def test_half_arithmetic_serves_single_operations_where_there_is_any():
    x = normal(100, dtype=np.float16)
    in_halves = re.compile(r"f(add|mul|div)\tv\d+\.8h")
    assert in_halves.search(assembly("fp16", kp.multiply, x, x))
    assert not in_halves.search(assembly("fp16", kp.swiglu, x, x))
    assert not in_halves.search(assembly("neon", kp.multiply, x, x))


def test_macos_keeps_its_reserved_register():
    text = product("i8mm", "q4_0", 20, triple="arm64-apple-macos")
    assert "smmla" in text
    assert not re.search(r"\b[xw]18\b", text)


def test_code_for_one_vector_length_is_never_cached_as_another_s():
    assert len({symbol(tier, run, ()) for tier in TIERS.values()}) == len(TIERS) == 8
