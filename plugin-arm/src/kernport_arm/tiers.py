"""The instruction sets, from the least capable to the most."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernport_arm.dots import QuadDot, WideningDot
from kernport_arm.floats import FmlaPacking
from kernport_arm.matrices import MatrixPacking, OctetDot
from kernport_arm.signed import SignedPacking
from kernport_jit import Dot, Isa, Tile
from kernport_jit.kernels.formats import BlockFormat
from kernport_jit.kernels.packing import Packing
from kernport_jit.kernels.words import IntegerPacking, WordPacking
from kernport_jit.language import (
    Type,
    Value,
    as_value,
    concatenate,
    constant,
    i8,
    i32,
    intrinsic,
    split,
    u8,
)

#: The lengths for which SVE is used. At 128 bits it has nothing over NEON.
SVE_BITS = 256, 512

_FULL_SYSTEM = 15  # isb's only option


@dataclass(frozen=True, kw_only=True)
class Tier(Isa):
    integer_tile: Tile

    @property
    def needs(self) -> set[str]:
        """LLVM's names for what the processor must have, and the length of its SVE vectors."""
        length = [f"sve{128 * self.vscale}"] if self.vscale else []
        return {*(feature.removeprefix("+") for feature in self.features), *length}

    def dot(self, bits: int) -> Dot:
        if "i8mm" in self.needs:
            return OctetDot(self.integer_tile)
        if {"dotprod", "sve"} & self.needs:
            return QuadDot(self.integer_tile)
        return WideningDot(self.integer_tile, bits)

    def quantized_packing(self, format: BlockFormat) -> Packing:
        kind = MatrixPacking if "i8mm" in self.needs else SignedPacking
        return kind(format, self.lanes, self.dot(format.bits))

    def float_packing(self, element: Type) -> FmlaPacking:
        return FmlaPacking(element, self.lanes, self.float_tile)

    def word_packing(self, element: Type) -> WordPacking | None:
        """With no scales to hold, sdot has room for as large a tile as fmla."""
        if element == i8 and {"dotprod", "sve"} & self.needs:
            return IntegerPacking.of(self.lanes, QuadDot(self.float_tile))
        return super().word_packing(element)

    def lookup(self, table: Sequence[int], codes: Value) -> Value:
        """NEON's tbl, eight or sixteen bytes at a time."""
        entries, parts = constant(u8.times(16), table), split(codes, min(codes.lanes, 16))
        name = f"llvm.aarch64.neon.tbl1.v{parts[0].lanes}i8"
        return concatenate([intrinsic(name, part.type, entries, part) for part in parts])

    def relax(self) -> None:
        """`yield` does nothing on a core with one thread, while `isb` really waits."""
        intrinsic("llvm.aarch64.isb", None, as_value(_FULL_SYSTEM, i32))


NEON = Tier(
    "neon",
    features=("+neon",),
    lanes=4,
    vector_register="w",
    converts_halves=True,
    float_tile=Tile(5, 4),
    attention_tile=Tile(4, 6),
    integer_tile=Tile(2, 3),
    spins=5_000,
)
FP16 = replace(NEON, name="fp16", features=(*NEON.features, "+fullfp16"))
DOTPROD = replace(
    FP16, name="dotprod", features=(*FP16.features, "+dotprod"), integer_tile=Tile(5, 2)
)
I8MM = replace(DOTPROD, name="i8mm", features=(*DOTPROD.features, "+i8mm"), integer_tile=Tile(4, 4))


def _with_sve(base: Tier, name: str, bits: int, integer_tile: Tile) -> Tier:
    return replace(
        base,
        name=f"{name}{bits}",
        features=(*base.features, "+sve"),
        vscale=bits // 128,
        lanes=bits // 32,
        float_tile=Tile(8, 2),
        attention_tile=Tile(4, 6) if bits == 256 else Tile(8, 3),
        integer_tile=integer_tile,
    )


#: Under the names that the `max_isa` setting takes, a tier for each vector length.
LADDER = {
    **{tier.name: [tier] for tier in (NEON, FP16, DOTPROD, I8MM)},
    "sve": [_with_sve(FP16, "sve", bits, Tile(4, 3)) for bits in SVE_BITS],
    "svei8mm": [_with_sve(I8MM, "svei8mm", bits, I8MM.integer_tile) for bits in SVE_BITS],
}
TIERS = {tier.name: tier for rung in LADDER.values() for tier in rung}
