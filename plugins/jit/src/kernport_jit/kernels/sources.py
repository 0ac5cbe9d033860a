"""The forms in which a product's weights can come, and how a tiled product unpacks each."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from kernport_jit.kernels.packing import FloatPacking, Packing
from kernport_jit.kernels.unpacked import Unpacked
from kernport_jit.language import (
    Array,
    Pointer,
    Span,
    Value,
    f32,
    loop,
    minimum,
    when,
)

_ROWS_AHEAD = 12  # The pieces are too short and far apart for the processor to foresee.


class Patch(NamedTuple):
    """A task's share of the weights for now: so many strips of outputs, by so many blocks."""

    first_strip: Value
    strips: Value
    first_block: Value
    blocks: Value


class Source(ABC):
    """The weights of one entry of a batch. `w` is (..., outputs, inputs) unless it is packed."""

    def __init__(self, packing: Packing, w: Array, entry: Value, offsets: Array) -> None:
        self.packing, self.w, self.offsets = packing, w, offsets
        self.start = w.row(entry, inner=2)

    @abstractmethod
    def fill(self, unpacked: Unpacked, patch: Patch) -> None: ...


class Packed(Source):
    """Panels, each at its offset in bytes. They may so belong to several matrices."""

    def panel(self, index: Value) -> Pointer:
        return self.start.after(self.offsets.data[minimum(index, self.offsets.shape[0] - 1)])

    def fill(self, unpacked: Unpacked, patch: Patch) -> None:
        panels, step = self.packing.tile.panels, self.packing.blocks_read
        for index in loop(patch.strips * panels):
            strip, panel = (
                unpacked.strip(index // panels),
                self.panel(patch.first_strip * panels + index),
            )
            for block in loop(0, patch.blocks, step):
                for at, operands in enumerate(
                    self.packing.read(panel, (patch.first_block + block) // step)
                ):
                    strip.store(block + at, index % panels, operands)


class AlongInputs(Source):
    """A plain matrix in which each output's weights are contiguous."""

    packing: FloatPacking

    def fill(self, unpacked: Unpacked, patch: Patch) -> None:
        packing, w = self.packing, self.w
        panels, first = packing.tile.panels, patch.first_block * packing.block
        for index in loop(patch.strips * panels):
            strip, output = (
                unpacked.strip(index // panels),
                (patch.first_strip * panels + index) * packing.lanes,
            )

            def row(lane: Value, output: Value = output) -> Pointer:
                return (self.start + first).after(
                    minimum(output + lane, w.shape[-2] - 1) * w.strides[-2]
                )

            def block(column: Value, strip: Unpacked = strip, index: Value = index) -> Pointer:
                return strip.start(column // packing.block, index % panels).view(f32)

            packing.turn(row, minimum(w.shape[-1] - first, patch.blocks * packing.block), block)


class AlongOutputs(Source):
    """Each input's weights are contiguous, and start at its offset in bytes."""

    def fill(self, unpacked: Unpacked, patch: Patch) -> None:
        lanes, panels, size = self.packing.lanes, self.packing.tile.panels, self.packing.block
        first, inputs = patch.first_strip * (panels * lanes), self.offsets.shape[0]
        for step in loop(patch.blocks * size):
            input = patch.first_block * size + step
            weights = (self.start + first).after(self.offsets.data[minimum(input, inputs - 1)])
            later = self.offsets.data[minimum(input + _ROWS_AHEAD, inputs - 1)]
            for line in loop(0, patch.strips * (panels * lanes) + 16, 16):
                (self.start + (first + line)).after(later).prefetch()
            # Past the last input there is nothing to read, and so zeros fill the block.
            outputs = (self.w.shape[-2] - first) * (input < inputs).to(first.type)
            for strip in loop(patch.strips):
                start = strip * (panels * lanes)
                place = unpacked.strip(strip).start(step // size, 0).view(f32) + step % size * lanes
                with when(start + panels * lanes <= outputs):
                    for panel in range(panels):
                        (place + panel * size * lanes).store(
                            weights[Span(start + panel * lanes, lanes)]
                        )
                with when(start + panels * lanes > outputs):
                    for index in loop(panels):
                        span = Span.before(outputs, start + index * lanes, lanes)
                        (place + index * (size * lanes)).store(weights[span])
