"""Turns a list of calls into as few replays as their backends allow."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import groupby
from typing import Any, TypeAlias

from kernport.arguments import is_aligned, is_dense
from kernport.backend import Backend, Recording
from kernport.calls import ARRAY_TYPES, IN_PLACE, Call
from kernport.devices import device_of
from kernport.dispatch import contained, run
from kernport.routing import Route, current_route

#: The temporary memory of each backend, for programs that never run at the same time.
Scratch: TypeAlias = dict[Backend, list[Any]]


class Program:
    """Calls bound to their arrays and backends, to be run again as the arrays' contents change.

    Neighbouring recordable calls on one backend become one step. Any other is a step of its own,
    and so is every call while a profile is being taken.
    """

    @contained
    def __init__(self, calls: Iterable[Call], scratch: Scratch | None = None) -> None:
        route = current_route()
        bound = _bind(route, calls)
        self.steps: list[Callable[[], None]] = (
            [partial(route.timer, *pair, *_steps([pair], scratch)) for pair in bound]
            if route.timer
            else [*_steps(bound, scratch)]
        )

    @property
    def recordings(self) -> list[Recording]:
        owners = (getattr(step, "__self__", None) for step in self.steps)
        return [owner for owner in owners if isinstance(owner, Recording)]

    def relocatable(self, arguments: Sequence[Any]) -> Callable[[tuple[Any, ...]], None] | None:
        """As `Recording.relocatable`, if the whole program is one recording."""
        whole = len(self.steps) == len(self.recordings) == 1
        return self.recordings[0].relocatable(arguments) if whole else None

    def run(self) -> None:
        for step in self.steps:
            step()


def _bind(route: Route, calls: Iterable[Call]) -> Iterator[tuple[Backend, Call]]:
    """Each call with its backend. One that cannot write to a transposed `out` gets a copy."""
    stand_in = cache(lambda device, shape, dtype: device.empty(shape, dtype))
    for call in (each for each in calls if 0 not in each.shape):
        backend = route.choose(call)
        takes_any = call.operation in IN_PLACE or call.operation in backend.writes_transposed
        if takes_any or is_dense(call.out) or not is_aligned(call.out):
            yield backend, call
            continue
        dense = stand_in(device_of(call.out), call.shape, call.dtype)
        yield backend, call._replace(out=dense)
        yield route.choose(copy := call._replace(operation="copy", arguments=(dense,))), copy


def _steps(
    bound: Iterable[tuple[Backend, Call]], scratch: Scratch | None
) -> Iterator[Callable[[], None]]:
    for recorder, group in groupby(bound, lambda pair: _recorder(*pair)):
        if recorder is None:
            for backend, call in group:
                yield partial(run, backend, call.operation, call.arguments, call.out)
            continue
        recording = recorder.recording()
        if scratch is not None:
            recording.share(scratch.setdefault(recorder, []))
        for _, call in group:
            method = getattr(recorder, call.operation)
            recording.capture(partial(method, *call.arguments, out=call.out))
        yield recording.replay


def _recorder(backend: Backend, call: Call) -> Backend | None:
    """The backend, if it can record the call: a move between devices would not be replayed."""
    arrays = (x for x in (*call.arguments, call.out) if isinstance(x, ARRAY_TYPES))
    at_home = all(device_of(array) is backend.device and is_aligned(array) for array in arrays)
    recordable = getattr(getattr(backend, call.operation), "recordable", False)
    return backend if at_home and recordable else None
