"""Floating-point products."""

from collections.abc import Iterator
from dataclasses import dataclass

from kernport_arm.instructions import broadcasts
from kernport_jit.kernels.packing import FloatPacking
from kernport_jit.language import Pointer, Value, f32


@dataclass(frozen=True)
class FmlaPacking(FloatPacking):
    """On NEON one load of activations serves four columns."""

    def spreads(self, record: Pointer) -> Iterator[Value]:
        return broadcasts(record.view(f32), self.lanes)
