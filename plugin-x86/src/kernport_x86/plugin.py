"""Chooses the tier that this machine can run."""

import sys
from collections.abc import Mapping

import kernport as kp
from kernport_jit import CpuBackend
from kernport_jit.backend import require_llvm
from kernport_jit.host import process_architecture
from kernport_jit.isa import up_to_cap
from kernport_x86.exported import processor_check
from kernport_x86.tiers import AVX2, TIERS, Tier, for_zen

KERNPORT_API = 1


class X86(CpuBackend):
    name, priority = "x86", 50
    tiers, triple = TIERS, "x86_64-unknown-linux-gnu"

    def detect(self) -> Tier:
        if (architecture := process_architecture()) not in ("x86_64", "amd64"):
            raise kp.Unsupported(f"it needs 64-bit x86, and this is {architecture}")
        if sys.maxsize < 2**32:
            raise kp.Unsupported("it needs a 64-bit Python")
        require_llvm()
        from kernport_jit.compiler import host_cpu, host_features

        # LLVM reports a vector extension only if XGETBV shows that the OS saves its registers.
        tier = best_tier(host_features())
        return for_zen(tier) if host_cpu().startswith("znver") else tier

    def processor_check(self, isa: Tier) -> str:
        return processor_check(isa)


def best_tier(features: Mapping[str, bool]) -> Tier:
    for tier in reversed(up_to_cap(TIERS)):
        if all(map(features.get, tier.needs)):
            return tier
    missing = ", ".join(name for name in AVX2.needs if not features.get(name))
    raise kp.Unsupported(f"the processor lacks, or the system has not enabled: {missing}")


@kp.hookimpl
def kernport_backends() -> list[kp.Backend]:
    return [X86()]
