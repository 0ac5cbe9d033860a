"""Pairwise testing: a few of an operation's many forms, among those that a backend takes.

A fault hides in one option, or in that option together with one other thing. A fixed choice of
forms that shows them all would be declined in part, so the choice is made for each backend.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from heapq import heapify, heappop, heappush
from itertools import combinations, product
from typing import Any, NamedTuple, TypeAlias

from kernport.conformance.case import Case

#: The name of a setting or an option, and the place of its value. None is an option's default.
Level: TypeAlias = tuple[str, int | None]


class AnyOf:
    """Values of which one is enough: the first that the backend takes."""

    def __init__(self, *values: Any) -> None:
        self.values = values


class _Choice(NamedTuple):
    level: tuple[str, int]
    value: Any
    is_spare: bool


class Form(NamedTuple):
    """One value for each setting, and for some of the options."""

    values: dict[str, Any]
    #: The levels of the options that are not at their defaults.
    given: frozenset[Level]
    #: What a fault may be confined to: each level, and having no option or just this one.
    traits: list[Hashable]
    #: What running it puts to the test: each trait, and each given option beside each level.
    covers: frozenset[Hashable]


class Grid(Case):
    """Stands for the cases that `make` gives for settings and options, and is itself the first.

    Its forms have no option, one, two or all. `make` gives None for one that is not a valid call,
    or in which an option has no effect. Faults can hide in any `shape` but the first, as a stride
    does in a single row, so the first is tried with everything.
    """

    def __init__(
        self,
        make: Callable[..., Case | None],
        settings: Mapping[str, Sequence[Any]],
        **options: Sequence[Any],
    ) -> None:
        self.make = make
        self._settings, self._options = _choices(settings), _choices(options)
        first = make(**{name: choices[0].value for name, choices in self._settings.items()})
        vars(self).update(vars(first), name=f"{first} in every form")

    def cover(
        self, takes: Callable[[Case], bool], exhaustive: bool = False
    ) -> Iterator[tuple[Case, Form]]:
        """Cases that are taken, and together cover all that such cases can. It chooses greedily."""
        covered: set[Hashable] = set()
        heapify(queue := [(-len(form.covers), at) for at, form in enumerate(self.forms)])
        while queue:
            promised, at = heappop(queue)
            form = self.forms[at]
            if (gain := len(form.covers - covered)) < -promised:
                if gain:
                    heappush(queue, (-gain, at))
            elif (case := self.make(**form.values)) and takes(case):
                covered |= set() if exhaustive else form.covers
                yield case, form

    @cached_property
    def forms(self) -> list[Form]:
        """The plainest first, which keeps down the kernels that a backend must compile."""
        counts = sorted({0, 1, 2, len(self._options)})
        picks = [
            (settings, options)
            for settings in product(*self._settings.values())
            for count in counts
            for given in combinations(self._options.values(), count)
            for options in product(*given)
        ]
        picks.sort(key=lambda pick: sum(each.is_spare for part in pick for each in part))
        return [self._form(*pick) for pick in picks]

    def _form(self, settings: Sequence[_Choice], options: Sequence[_Choice]) -> Form:
        values = {each.level[0]: each.value for each in (*settings, *options)}
        given = frozenset(each.level for each in options)
        defaults = [(name, None) for name in self._options if name not in values]
        levels = [*given, *defaults, *(each.level for each in settings)]
        traits: list[Hashable] = [*levels, *[given] * (len(given) < 2)]
        pairs: list[Hashable] = [*product(given, levels)]
        if ("shape", 0) in levels:
            for each in traits, pairs:
                each += [*product(["in the first shape"], each)]
        return Form(values, given, traits, frozenset(traits + pairs))


def _choices(factors: Mapping[str, Sequence[Any]]) -> dict[str, list[_Choice]]:
    return {
        name: [
            _Choice((name, place), value, rank > 0)
            for place, level in enumerate(levels)
            for rank, value in enumerate(level.values if isinstance(level, AnyOf) else [level])
        ]
        for name, levels in factors.items()
    }
