"""The real plugin, found by its entry point in a real aarch64 Python under qemu."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests import emulation
from tests.helpers import run

pytestmark = pytest.mark.slow

#: Each CPU's tier. Every one runs the whole suite, on kernels cross-compiled for it.
CPUS = {
    "cortex-a53": "neon",
    "neoverse-n1": "dotprod",
    "neoverse-v1": "svei8mm256",
    "neoverse-n2": "i8mm",  # Its SVE is 128 bits wide.
    "a64fx": "sve512",
}


def check(cpu, **options):
    # NumPy's own dispatch is not under test, and SVE is slow to emulate.
    return emulation.check(
        "arm", cpu, "plugin-arm", "plugin-x86", OPENBLAS_CORETYPE="ARMV8", **options
    )


@pytest.fixture(scope="module")
def reports(request, tmp_path_factory):
    """The futures of the selected CPUs' checks, which run two at a time."""
    ask = "from llvmlite import binding; print(binding.get_process_triple())"
    triple = run(emulation.python_of("arm"), "-c", ask).stdout.strip()
    models, cache = emulation.tiny_llamas(), tmp_path_factory.mktemp("cache")
    # The wheels' own source, since its digest is part of the cache's keys.
    path = f"{emulation.python_path('plugin-arm')}:{emulation.ROOT}"

    def fill_and_check(cpu):
        filler = Path(__file__).with_name("fill_cache.py")
        run(
            sys.executable, filler, CPUS[cpu], triple, models, KERNPORT_CACHE=cache, PYTHONPATH=path
        )
        return check(cpu, KERNPORT_CACHE=cache)

    tests = [item for item in request.session.items if item.path == request.path]
    with ThreadPoolExecutor(2) as pool:
        selected = dict.fromkeys(
            test.callspec.params["cpu"] for test in tests if "reports" in test.fixturenames
        )
        yield {cpu: pool.submit(fill_and_check, cpu) for cpu in selected}


@pytest.mark.parametrize("cpu", CPUS)
def test_the_cpu_s_own_tier_conforms_and_runs_llamas(cpu, reports):
    report = reports[cpu].result()
    assert (report.backend, report.tier) == ("arm", CPUS[cpu])
    assert report.features == ([] if cpu == "cortex-a53" else ["fp16"])
    assert report.reasons["x86"] == "it needs 64-bit x86, and this is aarch64"
    assert report.cases("failed") == []
    assert len(report.cases("passed")) > 200
    assert report.wrong_logits() == {}


def test_llvm_compiles_on_the_machine_itself_within_the_cap(tmp_path):
    report = check(
        "neoverse-v1", step=29, llamas=False, KERNPORT_CACHE=tmp_path, KERNPORT_MAX_ISA="sve"
    )
    assert (report.backend, report.tier) == ("arm", "sve256")
    assert report.cases("failed") == []
    assert len(report.cases("passed")) > 5


@pytest.mark.parametrize(("cpu", "tier"), [("neoverse-n1", "fp16"), ("a64fx", "sve")])
def test_half_arithmetic_is_rounded_correctly(cpu, tier):
    done = run(
        *(emulation.python_of("arm"), Path(__file__).with_name("halves.py")),
        QEMU_CPU=cpu,
        PYTHONPATH=emulation.python_path("plugin-arm"),
        KERNPORT_MAX_ISA=tier,
    )
    assert done.stdout == "arm ['fp16'] 0\n"


def test_on_riscv64_it_declines_without_llvm():
    report = emulation.check("rvv", "rv64", "plugin-arm", step=0, llamas=False)
    assert report.reasons["arm"] == "it needs 64-bit Arm, and this is riscv64"
    assert not report.imported_llvm
