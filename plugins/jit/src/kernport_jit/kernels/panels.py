"""The one layout into which every block format is repacked, without loss.

A panel holds as many rows as a vector has lanes, with each number beside its like from the other
rows. A block is its scale and offset, and then for each group its subscales, its suboffsets and
its codes. Codes are cut into planes of 8, 4, 2 or 1 bits, so that shifts and masks alone bring
them back, `depth` neighbours from each row to a vector.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple

from kernport_jit.kernels.formats import GROUP, BlockFormat
from kernport_jit.language import (
    Pointer,
    Span,
    Type,
    Value,
    concatenate,
    f32,
    fma,
    i8,
    split,
    transpose,
    u8,
)


class Run(NamedTuple):
    """`span` weights of each row: `scale * (level - zero) + offset`."""

    scale: Value
    levels: list[Value]
    offset: Value | None


@dataclass(frozen=True)
class Panels:
    format: BlockFormat
    lanes: int
    depth: int

    @property
    def zero(self) -> int:
        """Formats with an offset get a zero in the middle too, which halves their sums' range."""
        return 1 << self.format.bits - 1 if self.format.has_offset else int(self.format.zero)

    @property
    def block_bytes(self) -> int:
        return self._header_bytes + self.format.groups * self._group_bytes

    def write(self, stored: Pointer, block: Pointer, lane: Value) -> None:
        """Put one row's block, as GGUF stores it, into its lane."""
        format, unpacked = self.format, self.format.read(stored)
        for index, number in enumerate([unpacked.scale, unpacked.offset][: self._numbers]):
            block.view(format.scale_type)[index * self.lanes + lane] = number
        for group, codes in enumerate(unpacked.codes):
            start = block + (self._header_bytes + group * self._group_bytes)
            smalls = [unpacked.subscales, unpacked.suboffsets][: self._smalls]
            for index, small in enumerate(
                each[group * self._runs + run] for each in smalls for run in range(self._runs)
            ):
                start.view(i8)[index * self.lanes + lane] = small
            for plane, width, shift in self._planes(start):
                fields = split(codes >> shift & (1 << width) - 1, 4 * width)
                packed = reduce(or_, (field << at * width for at, field in enumerate(fields)))
                pieces = split(packed, size := min(self.depth, packed.lanes))
                for index, piece in enumerate(pieces):
                    (plane + (index * self.lanes + lane) * size).store(piece)

    def read(self, panel: Pointer, group: Value) -> list[Run]:
        format, lanes = self.format, self.lanes
        block = panel + group // format.groups * self.block_bytes
        start = block + (self._header_bytes + group % format.groups * self._group_bytes)
        planes = [self._steps(*plane) for plane in self._planes(start)]
        levels = [format.level(reduce(or_, parts)) for parts in zip(*planes, strict=True)]

        def number(which: int, run: int) -> Value:
            value = block.view(format.scale_type)[Span(which * lanes, lanes)]
            if not format.has_subscales:
                return value
            return value * start.view(i8)[Span((which * self._runs + run) * lanes, lanes)].to(f32)

        runs, steps, moved = [], format.span // self.depth, float(self.zero - format.zero)
        for run in range(self._runs):
            scale = number(0, run)
            offset = fma(scale, moved, number(1, run)) if format.has_offset else None
            runs.append(Run(scale, levels[run * steps :][:steps], offset))
        return runs

    def _steps(self, plane: Pointer, width: int, shift: int) -> list[Value]:
        """One plane's bits of each step's codes, in their places."""
        size = min(self.depth, 4 * width)
        starts = range(0, 4 * width * self.lanes, size * self.lanes)
        packed = [plane[Span(start, size * self.lanes)] for start in starts]
        steps = [
            (each >> at - shift if at >= shift else each << shift - at) & (1 << width) - 1 << shift
            for at in range(0, 8, width)
            for each in packed
        ]
        if size == self.depth:
            return steps
        pieces, count = [step.view(Type("uint", 8 * size)) for step in steps], self.depth // size
        starts = range(0, len(pieces), count)
        return [concatenate(transpose(pieces[start:][:count])).view(u8) for start in starts]

    def _planes(self, group: Pointer) -> Iterator[tuple[Pointer, int, int]]:
        """Where each plane is, its width, and its lowest bit's place in a code."""
        shift = 0
        for width in (width for width in (8, 4, 2, 1) if self.format.code_bits & width):
            yield group + (self._small_bytes + 4 * shift * self.lanes), width, shift
            shift += width

    @property
    def _numbers(self) -> int:
        return 1 + self.format.has_offset

    @property
    def _smalls(self) -> int:
        return self._numbers * self.format.has_subscales

    @property
    def _runs(self) -> int:
        return GROUP // self.format.span

    @property
    def _header_bytes(self) -> int:
        return self.lanes * self._numbers * self.format.scale_type.size

    @property
    def _small_bytes(self) -> int:
        return self.lanes * self._smalls * self._runs

    @property
    def _group_bytes(self) -> int:
        return self._small_bytes + self.lanes * GROUP * self.format.code_bits // 8
