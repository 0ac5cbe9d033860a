"""The forms in which the direct product's weights can come, and how a task reads each."""

from abc import ABC, abstractmethod

from kernport_jit.kernels.packing import FloatPacking
from kernport_jit.kernels.tiles import CACHE_LINE
from kernport_jit.language import (
    Array,
    Operand,
    Pointer,
    Span,
    Value,
    concatenate,
    loop,
    minimum,
    scratch,
    transpose,
    where,
)

_PASS_BYTES = 256 << 10  # Every tile of a band reads these weights, from the second cache.
_ROWS_AHEAD = 12  # The pieces are too short and far apart for the processor to foresee.


def steps_in_pass(packing: FloatPacking, panels: int) -> int:
    return _PASS_BYTES // (panels * packing.operand.size) // packing.block * packing.block


class Source(ABC):
    """One strip of `count` panels, for one entry of a stack."""

    def __init__(
        self,
        packing: FloatPacking,
        count: int,
        w: Array,
        entry: Value,
        strip: Value,
        offsets: Array,
    ) -> None:
        self.packing, self.count, self.w, self.offsets = packing, count, w, offsets
        self.start, self.first_panel = w.row(entry, inner=2), strip * count

    @abstractmethod
    def panels(self, first: Value, steps: Value) -> list[Pointer]:
        """Where each panel's step 0 would be, once so many steps from the first can be read."""

    def in_memory(self) -> list[Pointer]:
        """The panels, if they exist before they are asked for, and so can be fetched early."""
        return []


class Packed(Source):
    """Panels, each at its offset in bytes. They may so belong to several matrices."""

    def panels(self, first: Value, steps: Value) -> list[Pointer]:
        return self.in_memory()

    def in_memory(self) -> list[Pointer]:
        last = self.offsets.shape[0] - 1
        indices = (minimum(self.first_panel + index, last) for index in range(self.count))
        return [self.start.after(self.offsets.data[index]) for index in indices]


class _Plain(Source):
    """A matrix (..., outputs, inputs), of which each pass packs its part."""

    def panels(self, first: Value, steps: Value) -> list[Pointer]:
        lanes = self.packing.lanes
        pitch = (steps_in_pass(self.packing, self.count) + 1) * lanes
        self.fill(memory := scratch(self.packing.element, self.count * pitch), pitch, first, steps)
        return [memory + (index * pitch - first * lanes) for index in range(self.count)]

    @abstractmethod
    def fill(self, memory: Pointer, pitch: int, first: Value, steps: Value) -> None: ...


class AlongInputs(_Plain):
    """Each output's weights are contiguous."""

    def fill(self, memory: Pointer, pitch: int, first: Value, steps: Value) -> None:
        packing, w = self.packing, self.w
        start = self.start + first * packing.depth
        columns = minimum(w.shape[-1] - first * packing.depth, steps * packing.depth)
        for index in loop(self.count):

            def row(lane: Value, index: Value = index) -> Pointer:
                output = (self.first_panel + index) * packing.lanes + lane
                return start.after(minimum(output, w.shape[-2] - 1) * w.strides[-2])

            packing.turn(row, columns, memory + index * pitch)


class AlongOutputs(_Plain):
    """Each input's weights are contiguous, and start at its offset in bytes."""

    def fill(self, memory: Pointer, pitch: int, first: Value, steps: Value) -> None:
        lanes, depth, inputs = self.packing.lanes, self.packing.depth, self.offsets.shape[0]
        start, width = self.start + self.first_panel * lanes, self.count * lanes
        outputs = self.w.shape[-2] - self.first_panel * lanes

        def row(input: Value) -> Pointer:
            return start.after(self.offsets.data[minimum(input, inputs - 1)])

        def move(step: Value, panel: Operand, spans: list[Span]) -> None:
            values = [
                self.packing.values(row((first + step) * depth + index), span)
                for index, span in enumerate(spans)
            ]
            words = values[0] if depth == 1 else concatenate(transpose(values))
            (memory + (panel * pitch + step * lanes)).store(words)

        whole = where(outputs >= width, minimum(inputs // depth - first, steps), 0)
        for step in loop(whole):
            for index in range(depth):
                later = row((first + step + _ROWS_AHEAD) * depth + index)
                for line in range(0, width * start.element.size + 1, CACHE_LINE):
                    later.after(line).prefetch()
            for panel in range(self.count):
                move(step, panel, [Span(panel * lanes, lanes)] * depth)
        for step in loop(whole, steps):
            ends = [where((first + step) * depth + i < inputs, outputs, 0) for i in range(depth)]
            for place in loop(self.count):
                move(step, place, [Span.before(end, place * lanes, lanes) for end in ends])
