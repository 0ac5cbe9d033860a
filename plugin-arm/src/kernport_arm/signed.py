"""Quantized products for instructions that multiply signed bytes, and so need no offset."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernport_jit.kernels.packing import QuantizedPacking
from kernport_jit.kernels.tiles import Sums
from kernport_jit.kernels.unpacked import Unpacked
from kernport_jit.language import Pointer, Value


@dataclass(frozen=True)
class SignedPacking(QuantizedPacking):
    """Takes the format's zero out wherever that costs least.

    For many rows it comes off the weights, once, as they are unpacked. For a few it comes off the
    sums, since a code of fewer than 8 bits is a signed byte as it stands.
    """

    @property
    def keeps_zero(self) -> bool:
        return self.format.bits < 8

    def unpack(self, scale: Value, levels: list[Value]) -> list[Value]:
        return self._plain.unpack(scale, levels)

    def sweep(self, weights: Unpacked, x: Pointer, blocks: Value, results: Pointer) -> None:
        self._plain.sweep(weights, x, blocks, results)

    def accumulate(
        self, totals: Sums, panels: Sequence[Sequence[Value]], records: Sequence[Pointer]
    ) -> Sums:
        """For a few rows. It adds back what `unpack` subtracted, and LLVM drops both."""
        zero = self.panels.zero if self.keeps_zero else 0
        codes = [[*panel[:2], *(weights + zero for weights in panel[2:])] for panel in panels]
        return super().accumulate(totals, codes, records)

    @property
    def _plain(self) -> QuantizedPacking:
        return QuantizedPacking(self.format, self.lanes, self.dot)
