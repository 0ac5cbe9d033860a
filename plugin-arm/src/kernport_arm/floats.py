"""Floating-point products."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernport_arm.instructions import broadcasts
from kernport_jit.kernels.packing import FloatPacking
from kernport_jit.kernels.tiles import Sums
from kernport_jit.language import Pointer, Value, f32, fma, pin


@dataclass(frozen=True)
class FmlaPacking(FloatPacking):
    """Keeps a tile's steps in order. On NEON one load of activations serves four columns."""

    def accumulate(
        self, totals: Sums, panels: Sequence[Sequence[Value]], records: Sequence[Pointer]
    ) -> Sums:
        rows = [broadcasts(record.view(f32), self.lanes) for record in records]
        for index in range(self.block):
            weights = [panel[index] for panel in panels]
            totals = [
                [pin(fma(w, x, total)) for w, total in zip(weights, row, strict=True)]
                for x, row in zip(map(next, rows), totals, strict=True)
            ]
        return totals
