"""The traces of a function for one kind of arguments, and when to make another."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import kernport as kp
from kernport_graph.capture.state import Capture
from kernport_graph.trees import is_held_weakly
from kernport_graph.variants import Variant

MAX_GRAPHS = 16

#: So many traces in a row may go out of date before calls begin to run directly between them.
_FREE_TRACES = 4
#: A trace costs about as much as this many calls.
_WORTHWHILE_REPLAYS = 64
_LONGEST_PAUSE = 1024


class Trace(NamedTuple):
    variant: Variant
    capture: Capture
    #: Whether some argument has to be brought into the machine's byte order.
    converts: bool

    def is_aliased(self, arrays: Sequence[kp.Array]) -> bool:
        return self.capture.arrays.alias(arrays, self.variant.written)


class Traces:
    """Most recently used first. It needs no lock, which a fork could leave held."""

    def __init__(self) -> None:
        self.all: list[Trace] = []
        self.replays = 0
        self._wasted = self._pause = 0
        self._watchers: list[object] = []

    def add(self, trace: Trace, objects: Sequence[Any]) -> None:
        current = [each for each in self.all if not each.capture.is_obsolete(objects)]
        self.all = [trace, *current[: MAX_GRAPHS - 1]]
        # They hold an object's arrays, which should not outlive it.
        forget = partial(_forget, weakref.ref(self))
        self._watchers = [weakref.ref(x, forget) for x in objects[1:] if is_held_weakly(x)]

    def promote(self, trace: Trace) -> None:
        self.all = [trace, *(other for other in self.all if other is not trace)]

    def should_pause(self) -> bool:
        """Whether to run directly for once, as state changes too often for traces to pay."""
        self._pause -= (pauses := self._pause > 0)
        return pauses

    def note_waste(self) -> None:
        self._wasted = 1 if self.replays >= _WORTHWHILE_REPLAYS else self._wasted + 1
        self._pause = min(2**self._wasted // 2**_FREE_TRACES, _LONGEST_PAUSE)
        self._wasted, self.replays = min(self._wasted, 32), 0


def _forget(reference: Callable[[], Traces | None], _: object) -> None:
    if traces := reference():
        traces.all = []
