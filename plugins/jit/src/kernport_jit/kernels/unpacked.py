"""Weights unpacked into the first cache, for a register tile to sweep over."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from kernport_jit.language import Pointer, Type, Value, scratch, u8

if TYPE_CHECKING:
    from kernport_jit.kernels.packing import Packing

_BYTES = 16 * 1024  # Half of a small first cache.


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
    """Scratch memory for a run of blocks of a tile's panels."""

    def __init__(self, packing: "Packing", panels: list[Pointer]) -> None:
        self._packing, self._panels = packing, panels
        # Only the types of these vectors are used, so their code is dropped as dead.
        types = [vector.type for vector in packing.unpack(panels[0])]
        *offsets, self._panel_bytes = accumulate((type.size for type in types), initial=0)
        self._places = list(zip(offsets, types, strict=True))
        self._block_bytes = len(panels) * self._panel_bytes
        self.capacity = max(1, _BYTES // self._block_bytes)
        self._memory = scratch(u8, self.capacity * self._block_bytes)

    def fill(self, slot: Value, block: Value) -> None:
        for panel, stored in zip(self._panels, self[slot], strict=True):
            vectors = self._packing.unpack(panel + block * self._packing.block_bytes)
            for index, vector in enumerate(vectors):
                stored.place(index).store(vector)

    def __getitem__(self, slot: Value) -> list[Vectors]:
        start = self._memory + slot * self._block_bytes
        offsets = range(0, self._block_bytes, self._panel_bytes)
        return [Vectors(start + offset, self._places) for offset in offsets]
