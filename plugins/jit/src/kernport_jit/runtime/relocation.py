"""Replays a few launches on other arrays, with as little Python on the way as can be.

The native side reads the arrays' addresses straight out of a tuple of them, and patches a copy of
the launches.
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
from kernport_jit.language import (
    Pointer,
    Value,
    Var,
    as_value,
    finish,
    i64,
    loop,
    scratch,
    spans,
    u8,
    when,
)
from kernport_jit.library import Library
from kernport_jit.runtime.cpython import Builtin, as_builtin, contents_of, data_of, items_of
from kernport_jit.runtime.scheduler import run_launches
from kernport_jit.runtime.workers import callable_at, ffi

_MAX_WORDS = 4096
_STACK_ROOM = 32 << 10


@Routine
def relocate_and_run(plan: Pointer, arrays: Value, pool: Value) -> None:
    """The last array holds the temporaries."""
    finish(_run(plan, arrays, pool, lambda: data_of(items_of(arrays)[plan[2]])))


@Routine
def relocate_and_run_briefly(state: Pointer, arrays: Value, _: Value) -> None:
    """A built-in function, for work too short to share or to release the GIL for."""
    python, room = Builtin(state), scratch(u8, _STACK_ROOM)
    status = _run(contents_of(python.given(0)), arrays, as_value(0), lambda: room.location)
    with when(status == 0):
        finish(python.call("Py_NewRef", python.known(None)))
    number = python.call("PyLong_FromLongLong", status)
    with when(number == 0):
        finish(0)
    result = python.call("PyObject_CallOneArg", python.given(1), number)
    python.call("Py_DecRef", number)
    finish(result)


def _run(plan: Pointer, arrays: Value, pool: Value, room: Callable[[], Value]) -> Value:
    """The plan is the counts of words, patches and arguments, then the words and the patches.

    A patch is a word, the array whose address is added to it, and a mask to align the sum with.
    """
    words, launches = plan[0], scratch(i64, _MAX_WORDS)
    for span in spans(words):
        launches[span] = (plan + 3)[span]
    for index in loop(plan[1]):
        patch, address = plan + (3 + words + 3 * index), Var(0)
        with when(patch[1] < plan[2]):
            address.value = data_of(items_of(arrays)[patch[1]])
        with when(patch[1] == plan[2]):
            address.value = room()
        launches[patch[0]] += address.value + patch[2] & ~patch[2]
    return run_launches(launches, words, pool)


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
        plan = array("q", [len(words), len(patches) // 3, len(arguments), *words, *patches])
        return cls(plan, list(homes), room and room + ALIGNMENT)

    def moves(self, x: kp.Array) -> bool:
        return any(low <= address_of(x) < high for low, high in self.extents)

    def replayer(
        self, library: Library, parallel: bool, check: Callable[[int], None], kept: object
    ) -> Callable[[tuple[Any, ...]], None]:
        if not parallel and self.room <= _STACK_ROOM:
            address = library.address(relocate_and_run_briefly)
            return as_builtin(address, self.plan.tobytes(), check, kept)
        native, plan = callable_at(library.address(relocate_and_run)), ffi.from_buffer(self.plan)
        room = self.room

        def replay(arrays: tuple[Any, ...], _kept: object = kept) -> None:
            if room:
                arrays = (*arrays, np.empty(room, np.uint8))
            workers = library.workers(kp.get_threads()) if parallel else 0
            if status := native(plan, id(arrays), workers):
                check(status)

        return replay
