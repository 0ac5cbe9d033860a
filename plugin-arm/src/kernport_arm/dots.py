"""The ways in which Arm multiplies small integers, one row of activations at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernport_arm.instructions import broadcasts, sadalp, sdot, smull
from kernport_jit import Dot
from kernport_jit.kernels.tiles import Sums
from kernport_jit.language import Pointer, Type, Value, i8, i16, zeros


@dataclass(frozen=True)
class SignedDot(Dot):
    """Multiplies signed bytes."""

    activation = i8

    def spreads(self, row: Pointer, lanes: int) -> Iterator[Value]:
        words = row.view(Type("int", 8 * self.depth))
        return (word.view(i8) for word in broadcasts(words, lanes))


@dataclass(frozen=True)
class WideningDot(SignedDot):
    """smlal, for plain NEON. Sums stay in 16 bits for as long as they must fit."""

    bits: int

    def step(self, sums: Value, weights: Value, activations: Value) -> Value:
        return sums + smull(weights, activations)

    def steps(
        self, sums: Sums, panels: Sequence[Sequence[Value]], rows: Sequence[Iterator[Value]]
    ) -> Sums:
        safe_steps = 1 if self.bits > 8 else 32767 // (min(2**self.bits - 1, 128) * 127)
        empty = [[zeros(8, i16)] * len(panels)] * len(rows)
        for first in range(0, len(panels[0]), safe_steps):
            short = super().steps(empty, [each[first:][:safe_steps] for each in panels], rows)
            sums = [list(map(sadalp, *pair)) for pair in zip(sums, short, strict=True)]
        return sums


@dataclass(frozen=True)
class QuadDot(SignedDot):
    """sdot adds four products to each lane."""

    depth = 4

    def step(self, sums: Value, weights: Value, activations: Value) -> Value:
        return sdot(sums, weights, activations)
