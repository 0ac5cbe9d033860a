"""Chooses the tier that this machine can run."""

import sys

import kernport as kp
from kernport_arm import detection
from kernport_arm.tiers import LADDER, TIERS, Tier
from kernport_jit import CpuBackend
from kernport_jit.backend import require_llvm
from kernport_jit.host import process_architecture
from kernport_jit.isa import up_to_cap

KERNPORT_API = 1


class Arm(CpuBackend):
    name, priority = "arm", 50
    tiers, triple = TIERS, "aarch64-unknown-linux-gnu"

    def detect(self) -> Tier:
        if (architecture := process_architecture()) not in ("aarch64", "arm64"):
            raise kp.Unsupported(f"it needs 64-bit Arm, and this is {architecture}")
        if sys.maxsize < 2**32:
            raise kp.Unsupported("it needs a 64-bit Python")
        require_llvm()
        return best_tier(detection.features())

    @property
    def features(self) -> frozenset[str]:
        halves = self.available and "+fullfp16" in self.library.isa.features
        return frozenset(["fp16"] if halves else [])

    def processor_check(self, isa: Tier) -> str:
        return detection.in_c(isa.needs, isa.vscale)


def best_tier(features: set[str]) -> Tier:
    usable = [tier for rung in up_to_cap(LADDER) for tier in rung if tier.needs <= features]
    if not usable:
        raise kp.Unsupported("the processor lacks, or the system has not enabled, NEON")
    return usable[-1]


@kp.hookimpl
def kernport_backends() -> list[kp.Backend]:
    return [Arm()]
