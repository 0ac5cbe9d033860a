"""Chooses the tier that this machine can run."""

from pathlib import Path
from types import MappingProxyType

import kernport as kp
from kernport_jit.isa import up_to_cap
from kernport_jit.prebuilt.backend import PrebuiltBackend
from kernport_jit.runtime.workers import callable_at, ffi
from kernport_rvv.detection import Extension, extensions, in_c, vector_bits
from kernport_rvv.tiers import TIERS, VECTOR_BITS, Tier

KERNPORT_API = 1


class Rvv(PrebuiltBackend):
    name, priority = "rvv", 50
    folder = Path(__file__).parent / "compiled"
    tiers = MappingProxyType({tier.name: tier for tier in TIERS.values()})

    def detect(self) -> Tier:
        found = extensions()
        if Extension.V not in found:
            raise kp.Unsupported("the processor lacks, or the system has not enabled, Vector 1.0")
        # V promises 128 bits, so that tier's code is safe to ask with.
        probe = self.open_library(TIERS[128, False]).address(vector_bits)
        return best_tier(callable_at(probe)(ffi.NULL, 0, 0), Extension.ZVFH in found)

    @property
    def features(self) -> frozenset[str]:
        return frozenset(["fp16"] if self.library.isa.converts_halves else [])

    def processor_check(self, isa: Tier) -> str:
        return in_c(Extension.V | Extension.ZVFH * isa.converts_halves, isa.vector_bits)


def best_tier(bits: int, zvfh: bool) -> Tier:
    allowed = up_to_cap({f"vlen{each}": each for each in VECTOR_BITS})
    return TIERS[max(each for each in allowed if each <= bits), zvfh]


@kp.hookimpl
def kernport_backends() -> list[kp.Backend]:
    return [Rvv()]
