"""Turns a list of calls into as few replays as their backends allow."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import groupby
from typing import Any

from kernport.arguments import is_aligned, is_dense
from kernport.backend import Backend, Recording
from kernport.calls import ARRAY_TYPES, IN_PLACE, Call
from kernport.devices import device_of
from kernport.dispatch import run
from kernport.routing import Route, Timer, current_route


class Program:
    """Calls bound to their arrays and backends, to be run again as the arrays' contents change.

    Neighbouring recordable calls on one backend become one step. Any other is a step of its own.
    """

    def __init__(self, calls: Iterable[Call]) -> None:
        route = current_route()
        bound = _bind(route, calls)
        self.steps: list[Callable[[], None]] = []
        self.recordings: list[Recording] = []
        groups = groupby(bound, lambda pair: (_recorder(*pair), route.timer and id(pair)))
        for (recorder, _), group in groups:
            pairs = list(group)
            if recorder is None:
                steps = [
                    partial(run, each, call.operation, call.arguments, call.out)
                    for each, call in pairs
                ]
                self._add(steps, pairs[0], route.timer)
                continue
            recording = recorder.recording()
            for _, call in pairs:
                method = getattr(recorder, call.operation)
                recording.capture(partial(method, *call.arguments, out=call.out))
            self.recordings += [] if route.timer else [recording]
            self._add([recording.replay], pairs[0], route.timer)

    def _add(
        self, steps: Sequence[Callable[[], None]], first: tuple[Backend, Call], timer: Timer | None
    ) -> None:
        """With a timer, each call is a group of its own."""
        self.steps += [partial(timer, *first, step) if timer else step for step in steps]

    def relocatable(self, arguments: Sequence[Any]) -> Callable[[tuple[Any, ...]], None] | None:
        """As `Recording.relocatable`, if the whole program is one recording."""
        if len(self.steps) != 1 or not self.recordings:
            return None
        return self.recordings[0].relocatable(arguments)

    def run(self) -> None:
        for step in self.steps:
            step()


def _bind(route: Route, calls: Iterable[Call]) -> Iterator[tuple[Backend, Call]]:
    """Each call with its backend. One that cannot write to a transposed `out` gets a copy."""
    scratch = cache(lambda device, shape, dtype: device.empty(shape, dtype))
    for call in (each for each in calls if 0 not in each.shape):
        backend = route.choose(call)
        takes_any = call.operation in IN_PLACE or call.operation in backend.writes_transposed
        if takes_any or is_dense(call.out) or not is_aligned(call.out):
            yield backend, call
            continue
        dense = scratch(device_of(call.out), call.shape, call.dtype)
        yield backend, call._replace(out=dense)
        yield route.choose(copy := call._replace(operation="copy", arguments=(dense,))), copy


def _recorder(backend: Backend, call: Call) -> Backend | None:
    """The backend, if it can record the call: a move between devices would not be replayed."""
    arrays = (x for x in (*call.arguments, call.out) if isinstance(x, ARRAY_TYPES))
    at_home = all(device_of(array) is backend.device and is_aligned(array) for array in arrays)
    recordable = getattr(getattr(backend, call.operation), "recordable", False)
    return backend if at_home and recordable else None
