"""Quantized products by widening multiply-adds of a vector of weights and a scalar activation.

There is no dot-product instruction, so a panel holds one weight of each row to a step, and
nothing is ever shuffled or summed across lanes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from kernport_jit import Dot
from kernport_jit.kernels.formats import GROUP
from kernport_jit.kernels.packing import QuantizedPacking
from kernport_jit.kernels.tiles import Accumulators, Sums
from kernport_jit.kernels.unpacked import Unpacked
from kernport_jit.language import (
    Pointer,
    Span,
    Type,
    Value,
    barrier,
    f32,
    fma,
    i8,
    i16,
    loop,
    zeros,
)

_UNROLL = 2
_CHAINS = 2


@dataclass(frozen=True)
class WideningDot(Dot):
    """vwmacc.vx from 16 bits into 32."""

    depth, activation = 1, i16

    @property
    def sum(self) -> Type:
        return Type("int", 2 * self.activation.bits)

    def step(self, sums: Value, weights: Value, activations: Value) -> Value:
        return sums + weights.to(self.sum) * activations.to(self.sum)


@dataclass(frozen=True)
class ShortDot(WideningDot):
    """vwmaccsu.vx from 8 bits into 16, at twice the rate, where a whole group's sum fits.

    The sum may wrap on its way, as long as it ends in range.
    """

    activation, unsigned = i8, True

    def operand(self, weights: Value) -> Value:
        return weights

    @staticmethod
    def holds(bits: int) -> bool:
        return GROUP * (1 << bits - 1) * 127 < 1 << 15


@dataclass(frozen=True)
class WideningPacking(QuantizedPacking):
    """Converts its sums directly, as vfwcvt widens for free, and so keeps fewer registers live."""

    dot: WideningDot

    def unpack(self, scale: Value, levels: list[Value]) -> list[Value]:
        scale, _, *operands = super().unpack(scale, levels)
        return [scale, *operands]

    def accumulate(
        self, totals: Sums, panels: Sequence[Sequence[Value]], records: Sequence[Pointer]
    ) -> Sums:
        """For one row. Its one sum is split up, or each vwmacc would wait for the last."""
        ((total,),), (panel,), (record,) = totals, panels, records
        sums = [self._first(record), *[zeros(self.lanes, self.dot.sum)] * (_CHAINS - 1)]
        row = record.view(self.dot.activation)
        for step, weights in enumerate(panel[1:]):
            x = self.dot.spread(row + step, self.lanes)
            sums[step % _CHAINS] = self.dot.step(sums[step % _CHAINS], weights, x)
        return [[self._add(total, sum(sums[1:], sums[0]), panel, record)]]

    def sweep(self, weights: Unpacked, x: Pointer, blocks: Value, results: Pointer) -> None:
        """Hiding vwmacc's latency takes most of the registers, so the totals stay in memory.

        The steps are a run-time loop because LLVM would hoist a whole block's loads, and spill.
        """
        (rows, panel_count), lanes = self.tile, self.lanes
        for block in loop(blocks):
            records, panels = self.records(x, block, rows), weights[block]
            sums = Accumulators([[self._first(record)] * panel_count for record in records])
            for step in loop(0, self.block, _UNROLL):
                operands = [panel.place(1) + step * lanes for panel in panels]
                sums.sums = self.dot.block(
                    sums.sums,
                    [[each[Span(i * lanes, lanes)] for i in range(_UNROLL)] for each in operands],
                    [record.view(self.dot.activation) + step for record in records],
                )
            for (r, record), (p, panel) in product(enumerate(records), enumerate(panels)):
                place = Span((r * panel_count + p) * lanes, lanes)
                results[place] = self._add(results[place], sums.sums[r][p], panel, record)
                barrier()

    def _first(self, record: Pointer) -> Value:
        """The low half of a record's start is the correction alone."""
        if self.dot.unsigned:
            return self.start(record).view(i16)[0].repeat(self.lanes)
        return zeros(self.lanes, self.dot.sum)

    def _add(self, total: Value, sums: Value, panel: Sequence[Value], record: Pointer) -> Value:
        return fma(sums.to(f32) * panel[0], self.scale(record)[0], total)
