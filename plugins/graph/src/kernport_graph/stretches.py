"""Cuts a list of calls into stretches, so that a change records again only what it touches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeAlias

import kernport as kp
from kernport.program import Program, Scratch
from kernport_graph.binding import Binder
from kernport_graph.graph import Buffer, reads, writes
from kernport_graph.sizes import Symbol, Values

#: Runs a stretch, given the arrays that the caller has lent for this run.
Step: TypeAlias = Callable[[Mapping[Buffer, kp.Array]], None]


@dataclass(eq=False)
class Stretch:
    """Neighbouring calls that depend on the same changing sizes, and on lent arrays or not."""

    calls: list[kp.Call]
    symbols: list[Symbol]
    lent: list[Buffer]
    scratch: Scratch
    _latest: tuple[list[int], Step] | None = None

    def step(self, binder: Binder, sizes: Values) -> Step:
        values = [sizes[symbol] for symbol in self.symbols]
        if not self._latest or self._latest[0] != values:
            self._latest = values, (_Aimed if self.lent else _Fixed)(self, binder)
        return self._latest[1]


def cut(
    calls: Sequence[kp.Call],
    depends: Sequence[set[Symbol]],
    moving: set[Symbol],
    lent: set[Buffer],
    scratch: Scratch,
) -> list[Stretch]:
    touched = [[each for each in (*reads(call), *writes(call)) if each in lent] for call in calls]
    stretches = []
    for _, run in groupby(range(len(calls)), lambda at: (depends[at] & moving, bool(touched[at]))):
        places = list(run)
        arrays = dict.fromkeys(buffer for at in places for buffer in touched[at])
        symbols = [*depends[places[0]] & moving]
        stretches.append(Stretch([calls[at] for at in places], symbols, [*arrays], scratch))
    return stretches


class _Fixed:
    def __init__(self, stretch: Stretch, binder: Binder) -> None:
        self._program = Program(map(binder.call, stretch.calls), stretch.scratch)

    def __call__(self, _: Mapping[Buffer, kp.Array]) -> None:
        self._program.run()


class _Aimed:
    """Works on the caller's own arrays, and keeps none of them alive.

    Many sizes come only once, so the first run is recorded on the arrays themselves. The second
    makes a recording that can be aimed at others, if the backend offers that.
    """

    def __init__(self, stretch: Stretch, binder: Binder) -> None:
        self._calls, self._lent, self._binder = stretch.calls, stretch.lent, binder
        self._scratch, self._runs = stretch.scratch, 0
        self._replay: Callable[[tuple[Any, ...]], None] | None = None

    def __call__(self, lent: Mapping[Buffer, kp.Array]) -> None:
        arrays = tuple([lent[buffer] for buffer in self._lent])
        self._runs += 1
        if self._runs == 2:
            # One array passed twice may be two arrays next time.
            stand_ins = [kp.HOST.allocate(array.nbytes) for array in arrays]
            self._replay = self._record(stand_ins, None).relocatable(stand_ins)
        if self._replay:
            self._replay(arrays)
        else:
            self._record(arrays, self._scratch).run()

    def _record(self, arrays: Sequence[kp.Array], scratch: Scratch | None) -> Program:
        binder = self._binder.lending(dict(zip(self._lent, arrays, strict=True)))
        return Program(map(binder.call, self._calls), scratch)
