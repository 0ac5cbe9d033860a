import re

import numpy as np
import pytest

import kernport as kp
from kernport_jit import CpuBackend
from kernport_jit.host import process_architecture
from kernport_rvv.plugin import best_tier
from kernport_rvv.tiers import TIERS
from tests.helpers import assembly_of, normal, python


class Target(CpuBackend):
    name = "target"


@pytest.mark.parametrize(
    ("bits", "tier"), [(128, "vlen128"), (1024, "vlen1024"), (4096, "vlen1024")]
)
def test_no_tier_needs_longer_vectors_than_the_machine_has(bits, tier):
    assert best_tier(bits, zvfh=False).name == tier


@pytest.mark.skipif(process_architecture() == "riscv64", reason="this is the right machine")
def test_another_architecture_is_declined_without_llvm():
    code = """
        import sys
        print(*(b.reason for b in kp.backends() if b.name == "rvv"), "llvmlite" in sys.modules)
    """
    assert (
        python(code).stdout
        == f"it needs Linux on riscv64, and this is {process_architecture()} False\n"
    )


@pytest.mark.parametrize("tier", [TIERS[128, False], TIERS[256, True]], ids=lambda tier: tier.name)
@pytest.mark.parametrize(
    ("format", "instruction"),
    [("q4_0", "vwmaccsu.vx"), ("q8_0", "vwmacc.vx"), ("f16", "vfmacc.vf")],
)
@pytest.mark.parametrize("rows", [1, 9])
def test_products_multiply_by_scalars_and_convert_halves_only_with_zvfh(
    tier, format, instruction, rows
):
    x, w = np.ones((rows, 64), np.float32), kp.quantize(normal(8, 64), format)
    text = assembly_of(Target(tier), kp.linear, x, w)
    assert instruction in text
    assert ("vfwcvt.f.f.v" in text) == tier.converts_halves
    assert not re.search(r"\t(call|tail)\t", text)
