"""One tier for each vector length, with and without float16 vectors."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernport_jit import Isa, Tile
from kernport_jit.kernels.formats import BlockFormat
from kernport_jit.kernels.packing import FloatPacking, Packing
from kernport_jit.kernels.words import IntegerPacking, WordPacking
from kernport_jit.language import (
    Type,
    Value,
    add_lanes_unordered,
    concatenate,
    f32,
    i8,
)
from kernport_rvv.products import ShortDot, WideningDot, WideningPacking

VECTOR_BITS = 128, 256, 512, 1024


@dataclass(frozen=True, kw_only=True)
class Tier(Isa):
    """Code for vector registers of at least `vector_bits`. On shorter ones it is silently wrong.

    A vector is a group of two registers, and in products of four, so that each scalar operand
    and each instruction issued does more work.
    """

    vector_bits: int

    def quantized_packing(self, format: BlockFormat) -> Packing:
        if ShortDot.holds(format.bits):
            return WideningPacking(format, 2 * self.lanes, ShortDot(Tile(5, 2)))
        return WideningPacking(format, 2 * self.lanes, WideningDot(Tile(5, 1)))

    def float_packing(self, element: Type) -> FloatPacking:
        return FloatPacking(element, 2 * self.lanes, self.float_tile)

    def word_packing(self, element: Type) -> WordPacking | None:
        dot = WideningDot(self.float_tile)
        return IntegerPacking.of(2 * self.lanes, dot) if element == i8 else None

    def sum_each(self, vectors: Sequence[Value]) -> Value:
        """vfredusum does in one instruction what takes others a ladder of shuffles."""
        return concatenate([add_lanes_unordered(vector) for vector in vectors])


def tier(vector_bits: int, zvfh: bool) -> Tier:
    return Tier(
        f"vlen{vector_bits}" + "-zvfh" * zvfh,
        triple="riscv64-unknown-linux-gnu",
        cpu="generic-rv64",
        features=(
            "+m",
            "+a",
            "+f",
            "+d",
            "+c",
            "+v",
            f"+zvl{vector_bits}b",
            *["+zvfh"] * zvfh,
        ),
        abi="lp64d",
        vector_bits=vector_bits,
        lanes=2 * vector_bits // f32.bits,
        converts_halves=zvfh,
        float_tile=Tile(5, 1),
        attention_tile=Tile(4, 3) if vector_bits <= 256 else Tile(8, 1),
        streams=1,
        few_rows=1,
        queries_together=1,
    )


TIERS = {(bits, zvfh): tier(bits, zvfh) for bits in VECTOR_BITS for zvfh in (False, True)}
