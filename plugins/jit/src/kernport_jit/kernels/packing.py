"""How weights and activations are laid out for a product, and how one block of it is multiplied.

Weights are cut into panels of as many rows as a vector has lanes, and panels into blocks along
the rows. Activations are cut into the same blocks, each stored as a record.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from kernport_jit.kernels.dot import Dot
from kernport_jit.kernels.formats import GROUP, BlockFormat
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
    reduce,
    round_to_int,
    spans,
    transpose,
    u8,
)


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
    @abstractmethod
    def block_bytes(self) -> int:
        """The size of one block of a packed panel."""

    @property
    @abstractmethod
    def record_bytes(self) -> int: ...

    @property
    @abstractmethod
    def products_per_nanosecond(self) -> float:
        """Roughly, for scheduling."""

    @abstractmethod
    def pack(self, rows: Sequence[Pointer], columns: Value, panel: Pointer, lane: Value) -> None:
        """Rearrange a few rows into a panel's lanes from `lane` on, losing nothing."""

    @abstractmethod
    def encode(self, row: Pointer, columns: Value, records: Pointer) -> None:
        """Write a row of activations. `records` steps from one block's record to the next."""

    @abstractmethod
    def unpack(self, block: Pointer) -> list[Value]:
        """One block of a panel, as the vectors that `accumulate` takes."""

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
    def block_bytes(self) -> int:
        return self.block * self.lanes * self.element.size

    @property
    def record_bytes(self) -> int:
        return self.block * f32.size

    @property
    def products_per_nanosecond(self) -> float:
        return 5 * self.lanes

    def pack(self, rows: Sequence[Pointer], columns: Value, panel: Pointer, lane: Value) -> None:
        bits = Type("uint", self.element.bits)
        for span in spans(columns, lanes=self.block):
            for index, column in enumerate(transpose([row.view(bits)[span] for row in rows])):
                (panel.view(bits) + ((span.start + index) * self.lanes + lane)).store(column)

    def encode(self, row: Pointer, columns: Value, records: Pointer) -> None:
        for span in spans(columns, lanes=self.block):
            (records + span.start // self.block).store(row[span])

    def unpack(self, block: Pointer) -> list[Value]:
        columns = block.view(self.element)
        return [columns[Span(index * self.lanes, self.lanes)] for index in range(self.block)]

    def accumulate(
        self, totals: Sums, panels: Sequence[Sequence[Value]], records: Sequence[Pointer]
    ) -> Sums:
        for index in range(self.block):
            column = [record.view(f32) + index for record in records]
            totals = add_outer_product(totals, column, [panel[index] for panel in panels])
        return totals


@dataclass(frozen=True)
class QuantizedPacking(Packing):
    """A block holds the format's own fields, with the rows interleaved as the `Dot` takes them.

    A record holds a group of activations rounded to -127..127, their scale, and the value that
    sums with unsigned weights start from, which takes the format's zero out of them.
    """

    format: BlockFormat
    lanes: int
    dot: Dot

    @property
    def tile(self) -> Tile:
        return self.dot.tile

    @property
    def block(self) -> int:
        return GROUP

    @property
    def block_bytes(self) -> int:
        return self.lanes * self.format.block_bytes

    @property
    def record_bytes(self) -> int:
        return GROUP * self.dot.activation.size + f32.size + i32.size

    @property
    def products_per_nanosecond(self) -> float:
        return 4 * self.lanes * self.dot.depth

    @property
    def keeps_zero(self) -> bool:
        """Whether codes are multiplied as they are stored, and the sums corrected."""
        return self.dot.unsigned

    def pack(self, rows: Sequence[Pointer], columns: Value, panel: Pointer, lane: Value) -> None:
        for block in loop(columns // GROUP):
            offset = block * self.format.block_bytes
            for field in self.format.fields:
                piece = Type("uint", field.element.bits * min(self.dot.depth, field.length))
                pieces = transpose(
                    [row.after(offset).view(u8).load(field.size).view(piece) for row in rows]
                )
                start = panel.after(offset * self.lanes).view(piece) + lane
                for index, vector in enumerate(pieces):
                    (start + index * self.lanes).store(vector)
                offset += field.size

    def encode(self, row: Pointer, columns: Value, records: Pointer) -> None:
        for block in loop(columns // GROUP):
            x, record = row[Span(block * GROUP, GROUP)], records + block
            # Compared as integers, NaN is the largest, and so reaches the result through the scale.
            scale = reduce(maximum, x.view(i32) & 0x7FFF_FFFF).view(f32) * (1 / 127)
            rounded = round_to_int(x * (1.0 / maximum(TINY, scale)))
            record.store(rounded.to(self.dot.activation))
            self.scale(record)[0] = scale
            if self.keeps_zero:
                self.start(record)[0] = ROUNDER_BITS - add_lanes(rounded) * self.format.zero

    def unpack(self, block: Pointer) -> list[Value]:
        scale, codes = self.format.read(block, self.lanes, self.dot.depth)
        weights = codes if self.keeps_zero else [code - self.format.zero for code in codes]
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
                fma(fma(biased.view(f32), panel[0], panel[1]), self.scale(record)[0], total)
                for biased, panel, total in zip(row_sums, panels, row_totals, strict=True)
            ]
            for record, row_sums, row_totals in zip(records, sums, totals, strict=True)
        ]

    def scale(self, record: Pointer) -> Pointer:
        return record.after(GROUP * self.dot.activation.size).view(f32)

    def start(self, record: Pointer) -> Pointer:
        return (self.scale(record) + 1).view(i32)
