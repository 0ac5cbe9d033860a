"""The instruction sets, from the least capable to the most."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernport_jit import Dot, Isa, Tile
from kernport_jit.kernels.words import WordPacking
from kernport_jit.language import (
    Type,
    Value,
    bf16,
    concatenate,
    constant,
    intrinsic,
    split,
    u8,
    u32,
)
from kernport_x86.dots import ByteDot, PairPacking, VnniDot, WordDot

_PSHUFB = {
    16: "llvm.x86.ssse3.pshuf.b.128",
    32: "llvm.x86.avx2.pshuf.b",
    64: "llvm.x86.avx512.pshuf.b.512",
}


@dataclass(frozen=True, kw_only=True)
class Tier(Isa):
    integer_tile: Tile

    @property
    def needs(self) -> list[str]:
        """LLVM's names for what the processor must have."""
        return [feature[1:] for feature in self.features if feature.startswith("+")]

    def dot(self, bits: int) -> Dot:
        if {"avxvnni", "avx512vnni"} & set(self.needs):
            return VnniDot(self.integer_tile)
        return ByteDot(self.integer_tile, bits) if bits < 7 else WordDot(self.integer_tile)

    def word_packing(self, element: Type) -> WordPacking | None:
        if element == bf16 and "avx512bf16" in self.needs:
            return PairPacking(u32, self.lanes, self.float_tile)
        return super().word_packing(element)

    def lookup(self, table: Sequence[int], codes: Value) -> Value:
        """pshufb, which looks up within each 16 bytes of a register."""
        bytes = min(codes.lanes, 4 * self.lanes)
        entries = constant(u8.times(bytes), [*table] * (bytes // 16))
        parts = [intrinsic(_PSHUFB[bytes], entries.type, entries, x) for x in split(codes, bytes)]
        return concatenate(parts)

    def relax(self) -> None:
        intrinsic("llvm.x86.sse2.pause", None)


AVX2 = Tier(
    "avx2",
    cpu="x86-64",
    features=("+avx2", "+fma", "+f16c", "+bmi", "+bmi2"),
    lanes=8,
    vector_register="v",
    converts_halves=True,
    float_tile=Tile(6, 2),
    direct_tiles=(Tile(6, 2), Tile(8, 1)),
    attention_tile=Tile(4, 2),
    integer_tile=Tile(6, 2),
    streams=4,
    spins=5_000,
)
AVX_VNNI = replace(
    AVX2, name="avxvnni", features=(*AVX2.features, "+avxvnni"), integer_tile=Tile(4, 2)
)
AVX512 = replace(
    AVX2,
    name="avx512",
    features=(*AVX2.features, "+avx512f", "+avx512bw", "+avx512dq", "+avx512vl"),
    lanes=16,
    float_tile=Tile(8, 3),
    direct_tiles=(Tile(6, 4), Tile(8, 3), Tile(8, 2), Tile(8, 1)),
    attention_tile=Tile(8, 3),
    integer_tile=Tile(4, 3),
    streams=8,
    few_rows=8,
    worth_sharing=12_000,
)
AVX512_VNNI = replace(AVX512, name="avx512vnni", features=(*AVX512.features, "+avx512vnni"))
AVX512_BF16 = replace(
    AVX512_VNNI, name="avx512bf16", features=(*AVX512_VNNI.features, "+avx512bf16")
)


def for_zen(tier: Tier) -> Tier:
    """AMD's cores read memory fastest from a few streams that are fetched far ahead."""
    return replace(tier, streams=2, prefetch_bytes=4096)


TIERS = {tier.name: tier for tier in (AVX2, AVX_VNNI, AVX512, AVX512_VNNI, AVX512_BF16)}
