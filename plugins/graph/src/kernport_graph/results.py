"""Memory for a graph's large results, taken back once their caller has let go of them."""

import weakref
from collections.abc import Hashable

import numpy as np

import kernport as kp

#: malloc recycles smaller blocks itself. These it gets from the system, zeroed page by page.
_RECYCLED_BYTES = 32 << 20
#: In `y = f(x)`, the last result is still held while the next is made.
_GENERATIONS = 2


class Results:
    def __init__(self) -> None:
        self._blocks: dict[Hashable, list[tuple[kp.Array, weakref.ref[kp.Array]]]] = {}

    def allocate(self, result: Hashable, nbytes: int) -> kp.Array:
        blocks = self._blocks.pop(result, [])
        if nbytes < _RECYCLED_BYTES:
            return kp.HOST.allocate(nbytes)
        free = [block for block, user in blocks if user() is None and block.size == nbytes]
        block = free[0] if free else kp.HOST.allocate(nbytes)
        # Views keep this array alive, where NumPy would skip a plain view of the block.
        lent = np.frombuffer(block.data, np.uint8)
        held = [each for each in blocks if each[1]() is not None]
        self._blocks[result] = [*held, (block, weakref.ref(lent))][-_GENERATIONS:]
        return lent
