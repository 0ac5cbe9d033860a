"""Quantized products by smmla, which multiplies two rows of activations by two of weights.

A panel interleaves its rows eight bytes at a time, so each step fills two registers: one for
each half of the panel. Sums come in 2 x 2 squares, and stay so until a tile is finished.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

from kernport_arm.dots import QuadDot
from kernport_arm.instructions import SEGMENT, in_each_segment, smmla
from kernport_arm.signed import SignedPacking
from kernport_jit.kernels.tiles import Accumulators, Sums
from kernport_jit.kernels.unpacked import Unpacked
from kernport_jit.language import (
    ROUNDER_BITS,
    Pointer,
    Value,
    add_pairs,
    concatenate,
    constant,
    f32,
    fma,
    i8,
    i32,
    i64,
    loop,
    pin,
    split,
    transpose,
    zeros,
)


@dataclass(frozen=True)
class OctetDot(QuadDot):
    """sdot on smmla's packing, for a few rows. Each row of weights sums in two lanes."""

    depth = 8

    def block(self, sums: Sums, panels: Sequence[Sequence[Value]], rows: Sequence[Pointer]) -> Sums:
        halves = [[_halves(step)[half] for step in panel] for panel in panels for half in (0, 1)]
        empty = [[zeros(sums[0][0].lanes, i32)] * len(halves)] * len(rows)
        return [
            [total + add_pairs(concatenate(row[2 * p : 2 * p + 2])) for p, total in enumerate(wide)]
            for wide, row in zip(sums, super().block(empty, halves, rows), strict=True)
        ]


@dataclass(frozen=True)
class MatrixPacking(SignedPacking):
    def unpack(self, scale: Value, levels: list[Value]) -> list[Value]:
        """Ends with the scale and its offset again, as squares. Only `sweep` reads those."""
        vectors = super().unpack(scale, levels)
        return [*vectors, *(concatenate(_to_squares(each, each)) for each in vectors[:2])]

    def accumulate(
        self, totals: Sums, panels: Sequence[Sequence[Value]], records: Sequence[Pointer]
    ) -> Sums:
        return super().accumulate(totals, [panel[:-2] for panel in panels], records)

    def sweep(self, weights: Unpacked, x: Pointer, blocks: Value, results: Pointer) -> None:
        """The squares of a panel's two halves take the places of the two rows that they hold."""
        tile = self.tile
        with Accumulators.over(results, tile, self.lanes, tile.panels * self.lanes) as totals:
            totals.sums = _in_pairs(_to_squares, totals.sums)
            for block in loop(blocks):
                records = self.records(x, block, tile.rows)
                totals.sums = self._add_squares(totals.sums, weights[block], records)
            totals.sums = _in_pairs(_to_rows, totals.sums)

    def _add_squares(
        self, totals: Sums, panels: Sequence[Sequence[Value]], records: Sequence[Pointer]
    ) -> Sums:
        """`accumulate`'s arithmetic. Activations stay in registers while the weights pass."""
        pairs = list(zip(records[::2], records[1::2], strict=True))
        steps = list(zip(*(self._side_by_side(*pair) for pair in pairs), strict=True))
        scales = [self._scales(*pair) for pair in pairs]
        for (p, panel), half in product(enumerate(panels), (0, 1)):
            sums = [constant(i32.times(self.lanes), ROUNDER_BITS)] * len(pairs)
            for index, activations in enumerate(steps):
                w = _halves(panel[2 + index])[half]
                sums = [pin(smmla(s, x, w)) for s, x in zip(sums, activations, strict=True)]
            panel_scale = _halves(panel[-2])[half]
            for row, biased, scale in zip(totals[half::2], sums, scales, strict=True):
                # fmla overwrites the offset. Loading it afresh keeps a copy off the vector pipes.
                scaled = fma(biased.view(f32), panel_scale, _halves(panel[-1])[half])
                row[p] = pin(fma(scaled, scale, row[p]))
        return totals

    def _side_by_side(self, *records: Pointer) -> list[Value]:
        """For each step, eight activations of one record and then of the other."""
        starts = range(0, self.block, SEGMENT)
        loaded = [[(each + start).view(i64).load(2) for each in records] for start in starts]
        return [self._everywhere(step.view(i8)) for rows in loaded for step in transpose(rows)]

    def _scales(self, *records: Pointer) -> Value:
        upper, lower = (self.scale(each).load(2) for each in records)
        return self._everywhere(upper.shuffle([0, 0, 2, 2], lower))

    def _everywhere(self, square: Value) -> Value:
        return pin(in_each_segment(square, self.lanes * f32.size // SEGMENT))


def _halves(x: Value) -> list[Value]:
    return split(x, x.lanes // 2)


def _to_squares(upper: Value, lower: Value) -> list[Value]:
    return _halves(concatenate(transpose([upper.view(i64), lower.view(i64)])).view(f32))


def _to_rows(left: Value, right: Value) -> list[Value]:
    both = concatenate([left, right]).view(i64)
    return [both[0::2].view(f32), both[1::2].view(f32)]


def _in_pairs(rearrange: Callable[[Value, Value], list[Value]], sums: Sums) -> Sums:
    """Rearrange each panel's vectors of rows 0 and 1, then those of rows 2 and 3, and so on."""
    pairs = (map(rearrange, *pair) for pair in zip(sums[::2], sums[1::2], strict=True))
    return [list(row) for pair in pairs for row in zip(*pair, strict=True)]
