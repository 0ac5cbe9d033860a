"""Weights unpacked into the first cache, and the register tile that sweeps over them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from kernport_jit.kernels.packing import Packing
from kernport_jit.kernels.tiles import Accumulators
from kernport_jit.language import Pointer, Type, Value, loop, scratch, u8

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

    def __init__(self, packing: Packing, panels: list[Pointer]) -> None:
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


def records_of(packing: Packing, activations: Pointer, block: Value, rows: int) -> list[Pointer]:
    first = activations + block * (rows * packing.record_bytes)
    return [first + row * packing.record_bytes for row in range(rows)]


def sweep(
    packing: Packing, weights: Unpacked, activations: Pointer, blocks: Value, results: Pointer
) -> None:
    """Add the products of so many blocks to one tile of results, which is stored densely."""
    tile, lanes = packing.tile, packing.lanes
    with Accumulators.over(results, tile, lanes, tile.panels * lanes) as totals:
        for block in loop(blocks):
            records = records_of(packing, activations, block, tile.rows)
            totals.sums = packing.accumulate(totals.sums, weights[block], records)
