"""Turns a list of calls into as few replays as their backends allow."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby

from kernport.arguments import is_aligned
from kernport.backend import Backend, Recording
from kernport.calls import ARRAY_TYPES, Call
from kernport.devices import device_of
from kernport.dispatch import run
from kernport.routing import current_route


class Program:
    """Calls bound to their arrays and backends, to be run again as the arrays' contents change.

    Neighbouring recordable calls on one backend become one step. Any other is a step of its own.
    """

    def __init__(self, calls: Iterable[Call]) -> None:
        route = current_route()
        bound = [(route.choose(call), call) for call in calls if 0 not in call.shape]
        self.steps: list[Callable[[], None]] = []
        self.recordings: list[Recording] = []
        for recorder, group in groupby(bound, lambda pair: _recorder(*pair)):
            if recorder is None:
                self.steps += [
                    partial(run, backend, call.operation, call.arguments, call.out)
                    for backend, call in group
                ]
                continue
            recording = recorder.recording()
            for _, call in group:
                method = getattr(recorder, call.operation)
                recording.capture(partial(method, *call.arguments, out=call.out))
            self.recordings.append(recording)
            self.steps.append(recording.replay)

    def run(self) -> None:
        for step in self.steps:
            step()


def _recorder(backend: Backend, call: Call) -> Backend | None:
    """The backend, if it can record the call: a move between devices would not be replayed."""
    arrays = (x for x in (*call.arguments, call.out) if isinstance(x, ARRAY_TYPES))
    at_home = all(device_of(array) is backend.device and is_aligned(array) for array in arrays)
    recordable = getattr(getattr(backend, call.operation), "recordable", False)
    return backend if at_home and recordable else None
