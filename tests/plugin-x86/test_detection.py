import json
import platform
import sys

import pytest

import kernport as kp
from kernport.settings import settings
from kernport_x86.plugin import X86, best_tier
from tests.emulation import qemu
from tests.helpers import kernport, python, run

AVX2 = "avx2 fma f16c bmi bmi2"
AVX512 = f"{AVX2} avx512f avx512bw avx512dq avx512vl"

on_x86 = pytest.mark.skipif(not X86().available, reason="this is no x86 with AVX2")


@pytest.mark.parametrize(
    ("features", "cap", "tier"),
    [
        (AVX2, None, "avx2"),
        (f"{AVX2} avxvnni", None, "avxvnni"),
        (f"{AVX2} avx512f", None, "avx2"),
        (AVX512, None, "avx512"),
        (f"{AVX512} avx512vnni", None, "avx512vnni"),
        (f"{AVX512} avx512vnni", "AVX-512", "avx512"),
        (f"{AVX512} avx512vnni", "avx_vnni", "avx2"),
        (f"{AVX512} avx512vnni avxvnni", "avxvnni", "avxvnni"),
        (AVX2, "avx512vnni", "avx2"),
    ],
)
def test_the_best_tier_within_the_cap_is_chosen(monkeypatch, features, cap, tier):
    monkeypatch.setattr(settings(), "max_isa", cap)
    assert best_tier(dict.fromkeys(features.split(), True)).name == tier


def test_a_processor_without_avx2_is_declined():
    with pytest.raises(kp.Unsupported, match=r"not enabled: avx2$"):
        best_tier(dict.fromkeys(AVX2.split(), True) | {"avx2": False})


def test_another_architecture_is_declined_without_llvm():
    code = """
        import sys, kernport_x86.plugin
        kernport_x86.plugin.process_architecture = lambda: "s390x"
        print(*(b.reason for b in kp.backends() if b.name == "x86"), "llvmlite" in sys.modules)
    """
    assert python(code).stdout == "it needs 64-bit x86, and this is s390x False\n"


@on_x86
def test_the_cap_comes_from_the_environment():
    listed = json.loads(kernport("backends", "--json", KERNPORT_MAX_ISA="avx2").stdout)
    assert [each["details"] for each in listed if each["name"] == "x86"] == ["avx2"]
    misspelt = kernport("backends", check=False, KERNPORT_MAX_ISA="avx22")
    assert "unknown tier 'avx22'; did you mean 'avx2'" in misspelt.stderr


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it emulates this very Python")
@pytest.mark.parametrize(
    ("cpu", "backend"),
    [("Nehalem", "portable"), ("Haswell,-xsave", "portable"), ("Skylake-Server", "x86")],
)
def test_an_emulated_processor_never_meets_an_instruction_that_it_lacks(cpu, backend):
    """Without xsave, CPUID shows AVX2 that no system has enabled. qemu has no AVX-512."""
    code = """if True:
        import numpy as np, kernport as kp
        from kernport.conformance import TABLE, check_case
        name = kp.which("softmax", np.ones(3, "f"))
        outcomes = [check_case(kp.routing.find_backend(name), case) for case in TABLE[::7]]
        print(name, [each for each in outcomes if each.status == "failed"])
    """
    # NumPy's own dispatch is not under test.
    done = run(qemu("x86_64"), "-cpu", cpu, sys.executable, "-c", code, OPENBLAS_CORETYPE="Nehalem")
    assert done.stdout == f"{backend} []\n"
