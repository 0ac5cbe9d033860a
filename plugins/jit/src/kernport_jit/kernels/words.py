"""Products of two narrow types, by instructions that take several neighbours in each lane.

Both operands are then rows of words, which the direct product treats as it does floats.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernport_jit.kernel import Kernel
from kernport_jit.kernels.dot import Dot
from kernport_jit.kernels.packing import FloatPacking
from kernport_jit.kernels.tiles import Sums
from kernport_jit.language import (
    Array,
    Pointer,
    Span,
    Stored,
    Type,
    Value,
    Var,
    add_lanes,
    i8,
    i32,
    spans,
    zeros,
)


@dataclass(frozen=True)
class WordPacking(FloatPacking):
    """`element` is the word. Zeros fill each row of activations to whole blocks."""

    def pack(self, row: Callable[[Value], Pointer], columns: Value, panel: Pointer) -> None:
        self.turn(row, columns, panel.view(self.element))

    def encode(self, row: Pointer, columns: Value, records: Pointer) -> None:
        for span in spans(columns, unroll=2, lanes=self.block * self.depth):
            (records + span.start // self.depth).store(self.values(row, span))


@dataclass(frozen=True)
class IntegerPacking(WordPacking):
    """int8 by int8, summed in int32."""

    dot: Dot

    @classmethod
    def of(cls, lanes: int, dot: Dot) -> "IntegerPacking":
        return cls(Type("uint", dot.depth * dot.activation.bits), lanes, dot.tile, dot)

    @property
    def depth(self) -> int:
        return self.dot.depth

    @property
    def operand(self) -> Type:
        return self.dot.activation.times(self.lanes * self.depth)

    def values(self, row: Pointer, span: Span) -> Value:
        weights = row.view(i8)[span]
        return self.dot.operand(weights ^ -128 if self.dot.unsigned else weights)

    def encode(self, row: Pointer, columns: Value, records: Pointer) -> None:
        """Unsigned weights are 128 too large. The word before the row makes up for that."""
        total = Var(zeros(self.block * self.depth, i32))
        for span in spans(columns, lanes=self.block * self.depth):
            (records + span.start // self.depth).store(row[span].to(self.dot.activation))
            total.value += row[span].to(i32)
        if self.dot.unsigned:
            records.view(i32)[-1] = add_lanes(total.value) * -128

    def first_sums(self, row: Pointer) -> Value:
        return row.view(i32)[-1].repeat(self.lanes) if self.dot.unsigned else zeros(self.lanes, i32)

    def accumulate(
        self, totals: Sums, panels: Sequence[Sequence[Value]], records: Sequence[Pointer]
    ) -> Sums:
        return self.dot.block(totals, panels, [each.view(self.dot.activation) for each in records])


@Kernel
def encode_words(row: Value, packing: WordPacking, x: Stored, out: Array) -> None:
    packing.encode(x.row(row), x.shape[-1], out.row(row))
