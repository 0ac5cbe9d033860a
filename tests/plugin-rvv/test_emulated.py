"""The wheel, built here and run in a riscv64 Python that has no LLVM."""

import re
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from kernport_rvv.tiers import VECTOR_BITS
from tests import emulation
from tests.helpers import run

pytestmark = pytest.mark.slow

# qemu then fills tail and masked-off elements with ones, as hardware may.
AGNOSTIC = "rvv_ta_all_1s=true,rvv_ma_all_1s=true"
MACHINES = list(product(VECTOR_BITS, [False, True]))


def cpu(bits, zvfh):
    return f"rv64,v=true,vlen={bits},{AGNOSTIC}" + ",zfh=true,zvfh=true" * zvfh


@pytest.fixture(scope="module")
def reports():
    """To save time, the two machines of each length run alternate cases, and swap at the next."""

    def check(bits, zvfh):
        start = (VECTOR_BITS.index(bits) + zvfh) % 2
        return emulation.check("rvv", cpu(bits, zvfh), "plugin-rvv", start=start, step=2)

    with ThreadPoolExecutor(2) as pool:
        yield {each: pool.submit(check, *each) for each in MACHINES}


@pytest.mark.parametrize(("bits", "zvfh"), MACHINES)
def test_each_vector_length_conforms_and_runs_a_llama(reports, bits, zvfh):
    report = reports[bits, zvfh].result()
    assert (report.backend, report.tier) == ("rvv", f"vlen{bits}" + "-zvfh" * zvfh)
    assert report.features == ["fp16"] * zvfh
    assert report.cases("failed") == []
    assert len(report.outcomes) >= 200
    excuses = re.compile("ml_dtypes|arithmetic on integers")
    assert [each for each in report.cases("skipped") if not excuses.search(each[1])] == []
    assert report.wrong_logits() == {}
    assert not report.imported_llvm


def test_code_for_short_vectors_is_right_on_long_ones():
    report = emulation.check(
        "rvv", cpu(512, True), "plugin-rvv", step=5, KERNPORT_MAX_ISA="vlen128"
    )
    assert (report.backend, report.tier) == ("rvv", "vlen128-zvfh")
    assert (report.cases("failed"), report.wrong_logits()) == ([], {})


def test_without_v_the_fallback_runs():
    report = emulation.check("rvv", "rv64,v=false", "plugin-rvv", "plugin-x86", step=3)
    assert report.backend == "fallback"
    assert "Vector 1.0" in report.reasons["rvv"]
    assert "this is riscv64" in report.reasons["x86"]
    assert (report.cases("failed"), report.wrong_logits()) == ([], {})


def test_kernels_built_from_other_source_are_never_loaded():
    code = """if True:
        import kernport as kp, kernport_jit.prebuilt.backend as prebuilt
        prebuilt.package_digest = lambda name: "edited"
        print(kp.backends()[0].reason)
    """
    found = {"QEMU_CPU": cpu(128, False), "PYTHONPATH": emulation.python_path("plugin-rvv")}
    assert "no kernels built from" in run(emulation.python_of("rvv"), "-c", code, **found).stdout
