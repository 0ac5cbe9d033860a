"""Replays a few launches on other arrays, with as little Python on the way as can be.

The native side reads the arrays' addresses straight out of a tuple of them, as C extensions do
through the macros PyTuple_GET_ITEM and PyArray_DATA, and patches a copy of the launches.
"""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

import kernport as kp
from kernport.devices import ALIGNMENT
from kernport_jit.kernel import Routine, address_of
from kernport_jit.language import Pointer, Value, i64, loop, scratch
from kernport_jit.library import Library
from kernport_jit.runtime.scheduler import run_launches
from kernport_jit.runtime.workers import callable_at, ffi

_MAX_WORDS = 4096


@Routine
def relocate_and_run(plan: Pointer, items: Value, pool: Value) -> None:
    """The plan is two counts, where an array keeps its address, the words, and then the patches.

    A patch is a word, the array whose address is added to it, and a mask to align the sum with.
    """
    words, patches, data_offset = plan[0], plan[1], plan[2]
    launches = scratch(i64, _MAX_WORDS)
    for index in loop(words):
        launches[index] = plan[3 + index]
    for index in loop(patches):
        patch = plan + (3 + words + 3 * index)
        address = Pointer.at(Pointer.at(items, i64)[patch[1]] + data_offset, i64)[0]
        launches[patch[0]] += address + patch[2] & ~patch[2]
    run_launches(launches, words, pool)


@dataclass
class Relocated:
    plan: "array[int]"
    extents: list[tuple[int, int]]
    #: The size of the one block that holds a call's temporaries.
    room: int

    @classmethod
    def of(
        cls, words: "array[int]", addresses: list[int], arguments: Sequence[Any], blocks: list[Any]
    ) -> "Relocated | None":
        """None if an argument is not among the addresses: a launch then has it some other way."""
        homes, room = {}, 0
        for at, x in enumerate(arguments):
            if isinstance(x, np.ndarray):
                homes[byte_bounds(x)] = at, address_of(x), 0
        for block in blocks:
            homes[byte_bounds(block)] = len(arguments), address_of(block) - room, ALIGNMENT - 1
            room += block.size + -block.size % ALIGNMENT

        words, unused = words[:], set(homes)
        patches: list[int] = []
        for word in addresses:
            for (low, high), (at, origin, mask) in homes.items():
                if low <= words[word] < high:
                    words[word] -= origin
                    patches += word, at, mask
                    unused.discard((low, high))
                    break
        if unused or len(words) > _MAX_WORDS:
            return None
        plan = array("q", [len(words), len(patches) // 3, object.__basicsize__, *words, *patches])
        return cls(plan, list(homes), room and room + ALIGNMENT)

    def moves(self, x: kp.Array) -> bool:
        return any(low <= address_of(x) < high for low, high in self.extents)

    def replayer(
        self, library: Library, parallel: bool, check: Callable[[int], None], kept: object
    ) -> Callable[[tuple[Any, ...]], None]:
        native, plan = callable_at(library.address(relocate_and_run)), ffi.from_buffer(self.plan)
        room, first_item = self.room, tuple.__basicsize__

        def replay(arrays: tuple[Any, ...], _kept: object = kept) -> None:
            if room:
                arrays = (*arrays, np.empty(room, np.uint8))
            workers = library.workers(kp.get_threads()) if parallel else 0
            if status := native(plan, id(arrays) + first_item, workers):
                check(status)

        return replay
