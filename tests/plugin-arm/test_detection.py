import ctypes
import sys
from types import SimpleNamespace

import pytest

import kernport as kp
from kernport.settings import settings
from kernport_arm.plugin import Arm
from kernport_arm.tiers import TIERS
from tests.helpers import python

# Bits of AT_HWCAP, and from 64 on of AT_HWCAP2, under the names of /proc/cpuinfo.
BITS = {"fp": 0, "asimd": 1, "fphp": 9, "asimdhp": 10, "asimddp": 20, "sve": 22}
BITS |= {"sve2": 64 + 1, "svei8mm": 64 + 9, "i8mm": 64 + 13}

A53 = "fp asimd"
CARMEL = f"{A53} fphp asimdhp"
N1 = f"{CARMEL} asimddp"
V1 = f"{N1} i8mm sve svei8mm"


@pytest.fixture
def backend_on(monkeypatch):
    """The backend as it finds itself on a system whose C library has these functions."""

    def detect(system, machine="aarch64", **functions):
        with monkeypatch.context() as patch:
            patch.setattr("kernport_arm.plugin.process_architecture", lambda: machine)
            patch.setattr(sys, "platform", system)
            patch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(**functions))
            backend = Arm()
            return backend.details if backend.available else backend.reason

    return detect


def linux(names, sve_bits=0):
    word = sum(1 << BITS[name] for name in names.split())
    inherit = 1 << 17  # a flag that may come with the length
    return {
        "getauxval": lambda key: {16: word % 2**64, 26: word >> 64}[key.value],
        "prctl": lambda option, *_: sve_bits // 8 | inherit if option == 51 and sve_bits else -1,
    }


@pytest.mark.parametrize(
    ("names", "sve_bits", "cap", "tier"),
    [
        (A53, 0, None, "neon"),
        (f"{A53} fphp", 0, None, "neon"),
        (CARMEL, 0, None, "fp16"),
        (N1, 0, None, "dotprod"),
        (f"{N1} i8mm", 0, None, "i8mm"),
        (f"{V1} sve2", 128, None, "i8mm"),
        (V1, 256, None, "svei8mm256"),
        (V1, 512, None, "svei8mm512"),
        (f"{CARMEL} sve", 512, None, "sve512"),
        (V1, 384, None, "i8mm"),
        (V1, 2048, None, "i8mm"),
        (V1, 0, None, "i8mm"),  # The length cannot be asked.
        (f"{N1} i8mm sve", 256, None, "i8mm"),
        (f"{A53} sve2", 256, None, "neon"),
        (f"{N1} i8mm sve2 svei8mm", 256, None, "i8mm"),
        (V1, 256, "SVE", "sve256"),
        (V1, 256, "i8mm", "i8mm"),
        (V1, 256, "neon", "neon"),
        (N1, 0, "sve-i8mm", "dotprod"),
    ],
)
def test_linux_gets_the_best_tier_in_the_cap(backend_on, monkeypatch, names, sve_bits, cap, tier):
    monkeypatch.setattr(settings(), "max_isa", cap)
    assert backend_on("linux", **linux(names, sve_bits)) == tier


def test_a_processor_without_neon_is_declined(backend_on):
    assert backend_on("linux", **linux("fp")).endswith("has not enabled, NEON")


@pytest.mark.parametrize(
    ("answers", "tier"),
    [
        ({}, "neon"),
        ({"FP16": 1, "DotProd": 1, "I8MM": 0}, "dotprod"),
        ({"FP16": 1, "DotProd": 1, "I8MM": 1}, "i8mm"),
    ],
)
def test_macos_is_asked_by_sysctl(backend_on, answers, tier):
    def sysctlbyname(name, answer, *_):
        if (key := name.decode().removeprefix("hw.optional.arm.FEAT_")) not in answers:
            return -1
        answer.contents.value = answers[key]
        return 0

    assert backend_on("darwin", "arm64", sysctlbyname=sysctlbyname) == tier


@pytest.mark.parametrize(
    ("present", "tier"),
    [
        ({19, 29, 34}, "neon"),
        ({67}, "fp16"),
        ({43}, "dotprod"),
        ({43, 67, 66}, "i8mm"),
        ({43, 46, 47, 57}, "i8mm"),  # SVE, whose length is unknown
    ],
)
def test_windows_is_asked_for_each_feature(backend_on, present, tier):
    assert backend_on("win32", "arm64", IsProcessorFeaturePresent=present.__contains__) == tier


def test_fp16_can_be_required_only_with_half_arithmetic():
    with kp.using(Arm(TIERS["fp16"])):
        kp.require("fp16")
    with kp.using(Arm(TIERS["neon"])), pytest.raises(kp.Unsupported, match="fp16"):
        kp.require("fp16")


def test_another_architecture_is_declined_without_llvm():
    code = """
        import sys
        from kernport_arm import plugin
        plugin.process_architecture = lambda: "armv7l"
        print(plugin.Arm().reason, set(plugin.Arm().features), "llvmlite" in sys.modules)
    """
    assert python(code).stdout == "it needs 64-bit Arm, and this is armv7l set() False\n"
