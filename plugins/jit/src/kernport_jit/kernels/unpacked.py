"""Weights unpacked into the first cache, for a register tile to sweep over."""

from collections.abc import Sequence
from copy import copy
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from kernport_jit.language import Operand, Pointer, Type, Value, as_value, f32, scratch, u8

if TYPE_CHECKING:
    from kernport_jit.kernels.packing import Operands, Packing

_BYTES = 18 * 1024  # A strip takes about half of a small first cache.


class Vectors(Sequence[Value]):
    """Vectors in memory, each loaded only where it is used, so that few are live at once."""

    def __init__(self, start: Pointer, places: Sequence[tuple[int, Type]]) -> None:
        self._start, self._places = start, places

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Vectors(self._start, self._places[index])
        return self.place(index).load(self._places[index][1].lanes)

    def place(self, index: int) -> Pointer:
        """Each vector is followed directly by the next."""
        offset, type = self._places[index]
        return self._start.after(offset).view(type.times(1))


class Unpacked:
    """Scratch memory for runs of `capacity` blocks of several strips, each a tile's panels wide.

    Indexing gives a block of the first strip.
    """

    def __init__(self, packing: "Packing", strips: int) -> None:
        # Only the types of these vectors are used, so their code is dropped as dead.
        vectors, offset = packing.read(scratch(u8, 1), as_value(0))[0]
        types = [vector.type for vector in vectors]
        *starts, self._offset_start = accumulate((type.size for type in types), initial=0)
        self._places = list(zip(starts, types, strict=True))
        self.has_offsets = offset is not None
        self._panel_bytes = self._offset_start + self.has_offsets * packing.lanes * f32.size
        self._block_bytes = packing.tile.panels * self._panel_bytes
        self.capacity = max(1, _BYTES // self._block_bytes // 2) * 2
        self._memory = scratch(u8, strips * self.capacity * self._block_bytes)

    def strip(self, index: Value) -> "Unpacked":
        other = copy(self)
        other._memory += index * (self.capacity * self._block_bytes)
        return other

    def start(self, block: Operand, panel: Operand) -> Pointer:
        return self._memory + (block * self._block_bytes + panel * self._panel_bytes)

    def offset(self, block: Operand, panel: Operand) -> Pointer:
        return (self.start(block, panel) + self._offset_start).view(f32)

    def store(self, block: Value, panel: Operand, operands: "Operands") -> None:
        for (start, _), vector in zip(self._places, operands.vectors, strict=True):
            (self.start(block, panel) + start).store(vector)
        if operands.offset is not None:
            self.offset(block, panel).store(operands.offset)

    def __getitem__(self, block: Value) -> list[Vectors]:
        panels = range(self._block_bytes // self._panel_bytes)
        return [Vectors(self.start(block, panel), self._places) for panel in panels]
