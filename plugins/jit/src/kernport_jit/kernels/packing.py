"""How weights and activations are laid out for a product, and how one block of it is multiplied.

Weights are cut into panels of as many rows as a vector has lanes, and panels into blocks along
the rows. Activations are cut into the same blocks, each stored as a record.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from kernport_jit.kernels.dot import Dot
from kernport_jit.kernels.formats import GROUP, BlockFormat
from kernport_jit.kernels.panels import Panels
from kernport_jit.kernels.tiles import Accumulators, Sums, Tile, add_outer_product
from kernport_jit.kernels.unpacked import Unpacked
from kernport_jit.language import (
    ROUNDER,
    ROUNDER_BITS,
    TINY,
    Pointer,
    Span,
    Type,
    Value,
    add_lanes,
    as_value,
    f32,
    fma,
    i32,
    loop,
    maximum,
    pin,
    reduce,
    round_to_int,
    spans,
    split,
    target,
    transpose,
    zeros,
)


class Operands(NamedTuple):
    """One block of a panel: what `accumulate` takes, and what is added to each weight, if any."""

    vectors: list[Value]
    offset: Value | None = None


class Packing(ABC):
    """Everything in a product that depends on the format or the instruction set."""

    lanes: int

    @property
    @abstractmethod
    def tile(self) -> Tile: ...

    @property
    @abstractmethod
    def block(self) -> int:
        """How many columns make a block."""

    @property
    def blocks_read(self) -> int:
        """How many blocks are stored so entwined that they are read together."""
        return 1

    @abstractmethod
    def panel_bytes(self, columns: int) -> int: ...

    @property
    @abstractmethod
    def record_bytes(self) -> int: ...

    @property
    @abstractmethod
    def products_per_nanosecond(self) -> float:
        """Roughly, for scheduling."""

    @abstractmethod
    def pack(self, row: Callable[[Value], Pointer], columns: Value, panel: Pointer) -> None:
        """Rearrange the row for each lane into a panel, losing nothing."""

    @abstractmethod
    def encode(self, row: Pointer, columns: Value, records: Pointer) -> None:
        """Write a row of activations. `records` steps from one block's record to the next."""

    @abstractmethod
    def read(self, panel: Pointer, index: Value) -> list[Operands]:
        """The blocks from `index * blocks_read` on."""

    @abstractmethod
    def accumulate(
        self, totals: Sums, panels: Sequence[Sequence[Value]], records: Sequence[Pointer]
    ) -> Sums:
        """Add one block's products of each record with each unpacked panel."""

    def sweep(self, weights: Unpacked, x: Pointer, blocks: Value, results: Pointer) -> None:
        """The register tile: add the products of so many blocks to densely stored results."""
        tile = self.tile
        with Accumulators.over(results, tile, self.lanes, tile.panels * self.lanes) as totals:
            for block in loop(blocks):
                records = self.records(x, block, tile.rows)
                totals.sums = self.accumulate(totals.sums, weights[block], records)

    def records(self, activations: Pointer, block: Value, rows: int) -> list[Pointer]:
        first = activations + block * (rows * self.record_bytes)
        return [first + row * self.record_bytes for row in range(rows)]

    def add_offsets(
        self, totals: Sums, offsets: Sequence[Value], records: Sequence[Pointer]
    ) -> Sums:
        """Where there are offsets, a record ends with the sum of its activations."""
        sums = [record.after(self.record_bytes - f32.size).view(f32) for record in records]
        return add_outer_product(totals, sums, offsets)


@dataclass(frozen=True)
class FloatPacking(Packing):
    """A block holds its columns one after another. Zeros fill the last."""

    element: Type
    lanes: int
    shape: Tile

    @property
    def tile(self) -> Tile:
        return self.shape

    @property
    def block(self) -> int:
        return 8

    @property
    def depth(self) -> int:
        """How many columns one lane takes in one step."""
        return 1

    @property
    def operand(self) -> Type:
        """One step of a panel, as `accumulate` takes it."""
        return self.element.times(self.lanes)

    def panel_bytes(self, columns: int) -> int:
        return -(-columns // (self.block * self.depth)) * self.block * self.operand.size

    @property
    def record_bytes(self) -> int:
        return self.block * f32.size

    @property
    def products_per_nanosecond(self) -> float:
        return 5 * self.lanes * self.depth

    def values(self, row: Pointer, span: Span) -> Value:
        """Weights as they go into a panel."""
        return row[span]

    def first_sums(self, row: Pointer) -> Value:
        return zeros(self.lanes)

    def pack(self, row: Callable[[Value], Pointer], columns: Value, panel: Pointer) -> None:
        bits = Type("uint", self.element.bits)
        self.turn(lambda lane: row(lane).view(bits), columns, panel.view(bits))

    def turn(self, row: Callable[[Value], Pointer], columns: Value, panel: Pointer) -> None:
        """Transpose the rows into a panel, whose elements are each one lane's step."""
        for lane in loop(0, self.lanes, target().side):
            rows = [row(lane + each) for each in range(target().side)]
            for span in spans(columns, lanes=self.block * self.depth):
                start = panel + (span.start // self.depth * self.lanes + lane)
                steps = [self.values(each, span).view(panel.element) for each in rows]
                for index, column in enumerate(transpose(steps)):
                    (start + index * self.lanes).store(column)

    def encode(self, row: Pointer, columns: Value, records: Pointer) -> None:
        for span in spans(columns, lanes=self.block):
            (records + span.start // self.block).store(row[span])

    def read(self, panel: Pointer, index: Value) -> list[Operands]:
        columns = panel.view(self.element) + index * (self.block * self.lanes)
        return [Operands([columns[Span(at * self.lanes, self.lanes)] for at in range(self.block)])]

    def accumulate(
        self, totals: Sums, panels: Sequence[Sequence[Value]], records: Sequence[Pointer]
    ) -> Sums:
        rows = [self.spreads(record) for record in records]
        for index in range(self.block):
            weights = [panel[index] for panel in panels]
            totals = [
                [pin(self.step(total, w, x)) for w, total in zip(weights, row, strict=True)]
                for x, row in zip(map(next, rows), totals, strict=True)
            ]
        return totals

    def spreads(self, record: Pointer) -> Iterator[Value]:
        """Each step's activation in every lane, loaded only when it is asked for."""
        return (record.view(f32)[index].repeat(self.lanes) for index in count())

    def step(self, sums: Value, weights: Value, activations: Value) -> Value:
        return fma(weights, activations, sums)


@dataclass(frozen=True)
class QuantizedPacking(Packing):
    """A block is a run of weights that share a scale.

    A record holds its activations rounded to -127..127, their scale, and the value that sums with
    unsigned weights start from, which takes the format's zero out of them.
    """

    format: BlockFormat
    lanes: int
    dot: Dot

    @property
    def panels(self) -> Panels:
        return Panels(self.format, self.lanes, self.dot.depth)

    @property
    def tile(self) -> Tile:
        return self.dot.tile

    @property
    def block(self) -> int:
        return self.format.span

    @property
    def blocks_read(self) -> int:
        return GROUP // self.block

    def panel_bytes(self, columns: int) -> int:
        return columns * self.panels.block_bytes // (GROUP * self.format.groups)

    @property
    def record_bytes(self) -> int:
        return self.block * self.dot.activation.size + 4 * (2 + self.format.has_offset)

    @property
    def products_per_nanosecond(self) -> float:
        return 4 * self.lanes * self.dot.depth

    @property
    def keeps_zero(self) -> bool:
        """Whether codes are multiplied as they are stored, and the sums corrected."""
        return self.dot.unsigned

    def pack(self, row: Callable[[Value], Pointer], columns: Value, panel: Pointer) -> None:
        for lane in loop(self.lanes):
            stored = row(lane)
            for block in loop(columns // (GROUP * self.format.groups)):
                packed = panel + block * self.panels.block_bytes
                self.panels.write(stored + block * self.format.block_bytes, packed, lane)

    def encode(self, row: Pointer, columns: Value, records: Pointer) -> None:
        for group in loop(columns // GROUP):
            scale, rounded = _rounded(row[Span(group * GROUP, GROUP)])
            for index, run in enumerate(split(rounded, self.block)):
                record = records + (group * self.blocks_read + index)
                record.store(run.to(self.dot.activation))
                self.scale(record)[0] = scale
                if self.keeps_zero:
                    self.start(record)[0] = ROUNDER_BITS - add_lanes(run) * self.panels.zero
                if self.format.has_offset:
                    self.scale(record)[2] = add_lanes(run).to(f32) * scale

    def read(self, panel: Pointer, index: Value) -> list[Operands]:
        runs = self.panels.read(panel, index)
        return [Operands(self.unpack(run.scale, run.levels), run.offset) for run in runs]

    def unpack(self, scale: Value, levels: list[Value]) -> list[Value]:
        weights = levels if self.keeps_zero else [each - self.panels.zero for each in levels]
        return [scale, scale * -ROUNDER, *map(self.dot.operand, weights)]

    def accumulate(
        self, totals: Sums, panels: Sequence[Sequence[Value]], records: Sequence[Pointer]
    ) -> Sums:
        """Sums start from the bits of `ROUNDER`, and so end as the float `ROUNDER + sum`.

        One fused multiply-add then both converts and scales them.
        """
        starts = [self.start(record)[0] if self.keeps_zero else ROUNDER_BITS for record in records]
        sums = self.dot.block(
            [[as_value(start, i32.times(self.lanes))] * len(panels) for start in starts],
            [panel[2:] for panel in panels],
            [record.view(self.dot.activation) for record in records],
        )
        return [
            [
                fma(self._scaled(biased.view(f32), panel), self.scale(record)[0], total)
                for biased, panel, total in zip(row_sums, panels, row_totals, strict=True)
            ]
            for record, row_sums, row_totals in zip(records, sums, totals, strict=True)
        ]

    def _scaled(self, biased: Value, panel: Sequence[Value]) -> Value:
        if self.format.scale_type == f32:  # With so many digits, its product with ROUNDER rounds.
            return (biased - ROUNDER) * panel[0]
        return fma(biased, panel[0], panel[1])

    def scale(self, record: Pointer) -> Pointer:
        return record.after(self.block * self.dot.activation.size).view(f32)

    def start(self, record: Pointer) -> Pointer:
        return (self.scale(record) + 1).view(i32)


def _rounded(x: Value) -> tuple[Value, Value]:
    """A group's scale, and its values as multiples of that."""
    # Compared as integers, NaN is the largest, and so reaches the result through the scale.
    scale = reduce(maximum, x.view(i32) & 0x7FFF_FFFF).view(f32) * (1 / 127)
    return scale, round_to_int(x * (1.0 / maximum(TINY, scale)))
