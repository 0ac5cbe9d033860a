"""Cuts a list of calls into stretches, so that a change records again only what it touches."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeAlias

import kernport as kp
from kernport.calls import ARRAY_TYPES
from kernport.dispatch import contained
from kernport.program import Program, Scratch
from kernport_graph.binding import Binder
from kernport_graph.graph import Buffer, Tensor, reads, writes
from kernport_graph.sizes import Symbol, Values, formula, hashing_by_form

#: Runs a stretch, given the arrays that the caller has lent for this run.
Step: TypeAlias = Callable[[Mapping[Buffer, kp.Array]], None]


@dataclass
class _Template:
    """For some sizes, a recording that can be aimed at other arrays, if the backend offers that."""

    #: The runs to go until it is made. One that would be used only once is not worth making.
    countdown: int
    replay: Callable[[tuple[Any, ...]], None] | None = None


@dataclass
class _Form:
    """What stretches share that differ only in their buffers, as those of a model's layers do."""

    stretches: int = 0
    _latest: tuple[list[int], _Template] | None = None

    def template(self, values: list[int]) -> _Template:
        if not self._latest or self._latest[0] != values:
            self._latest = values, _Template(1 if self.stretches > 1 else 2)
        return self._latest[1]


class Stretch:
    """Neighbouring calls that depend on the same changing sizes, and on lent arrays or not."""

    def __init__(self, calls: list[kp.Call], symbols: list[Symbol], scratch: Scratch) -> None:
        self.calls, self.symbols, self.scratch = calls, symbols, scratch
        used = (buffer for call in calls for buffer in (*reads(call), *writes(call)))
        self.buffers = [buffer for buffer in dict.fromkeys(used) if not buffer.source]
        #: Only a stretch that works on lent arrays has one.
        self.form: _Form | None = None
        self._latest: tuple[list[int], Step] | None = None

    def step(self, binder: Binder, sizes: Values) -> Step:
        values = [sizes[symbol] for symbol in self.symbols]
        if not self._latest or self._latest[0] != values:
            step: Step
            if self.form:
                step = _Aimed(self, binder, self.form.template(values))
            else:
                step = _Fixed(self, binder)
            self._latest = values, step
        return self._latest[1]

    def likeness(self) -> Hashable:
        places = {buffer: place for place, buffer in enumerate(self.buffers)}

        def key(x: Any) -> Hashable:
            if type(x) is Tensor:
                layout = x.storage.nbytes, x.offset, *x.shape, *x.strides
                # Arithmetic puts their values in place of the symbols that guards have pinned.
                return places.get(x.storage, x.storage), x.dtype, *(size + 0 for size in layout)
            return id(x) if isinstance(x, (*ARRAY_TYPES, kp.Weights)) else (formula(x), x)

        return tuple((c.operation, *map(key, (*c.arguments, c.out))) for c in self.calls)


@contained
def cut(
    calls: Sequence[kp.Call],
    depends: Sequence[set[Symbol]],
    moving: set[Symbol],
    lent: set[Buffer],
    scratch: Scratch,
) -> list[Stretch]:
    def kind(at: int) -> tuple[list[Symbol], bool]:
        borrows = not lent.isdisjoint([*reads(calls[at]), *writes(calls[at])])
        return [symbol for symbol in moving if symbol in depends[at]], borrows

    stretches: list[Stretch] = []
    forms: dict[Hashable, _Form] = {}
    for (symbols, borrows), run in groupby(range(len(calls)), kind):
        stretches.append(stretch := Stretch([calls[at] for at in run], symbols, scratch))
        if borrows:
            with hashing_by_form():
                stretch.form = forms.setdefault(stretch.likeness(), _Form())
            stretch.form.stretches += 1
    return stretches


class _Fixed:
    def __init__(self, stretch: Stretch, binder: Binder) -> None:
        self._program = Program(map(binder.call, stretch.calls), stretch.scratch)

    def __call__(self, _: Mapping[Buffer, kp.Array]) -> None:
        self._program.run()


class _Aimed:
    """Works on the caller's own arrays, and keeps none of them alive."""

    def __init__(self, stretch: Stretch, binder: Binder, template: _Template) -> None:
        self._calls, self._buffers, self._scratch = stretch.calls, stretch.buffers, stretch.scratch
        self._binder, self._template = binder, template
        self._places = [(buffer, binder.start(buffer)) for buffer in stretch.buffers]

    def __call__(self, lent: Mapping[Buffer, kp.Array]) -> None:
        template = self._template
        template.countdown -= 1
        if template.countdown == 0:
            # Buffers that share memory now may be apart next time.
            apart = {each: kp.HOST.allocate(self._binder.nbytes(each)) for each in self._buffers}
            template.replay = self._record(apart, None).relocatable([*apart.values()])
        if template.replay:
            template.replay(tuple([lent.get(buffer, start) for buffer, start in self._places]))
        else:
            self._record(lent, self._scratch).run()

    def _record(self, arrays: Mapping[Buffer, kp.Array], scratch: Scratch | None) -> Program:
        return Program(map(self._binder.lending(arrays).call, self._calls), scratch)
