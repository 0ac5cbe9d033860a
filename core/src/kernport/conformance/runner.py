"""Runs one case on one backend. A grid runs as many cases, and each of those in many layouts."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, Literal, NamedTuple, TypeAlias

import kernport as kp
from kernport.backend import FALLBACK
from kernport.conformance.case import FULL_PRECISION, Case
from kernport.conformance.cases import CASES
from kernport.conformance.grids import grids_of
from kernport.conformance.guards import Layout
from kernport.conformance.inputs import Input, floats, given, weights
from kernport.conformance.pairwise import Form, Grid
from kernport.conformance.trial import Mismatch, Subject, Trial
from kernport.formats import added_formats

#: Each with the axes that it takes to differ from the others.
_LAYOUTS: dict[Layout, int] = {
    "shifted": 1,
    "gaps": 1,
    "flipped": 1,
    "broadcast": 1,
    "rows": 2,
    "transposed": 2,
}


class Outcome(NamedTuple):
    status: Literal["passed", "failed", "skipped"]
    detail: str


Attempt: TypeAlias = Callable[[], Outcome]


def all_cases() -> Iterator[Case]:
    """The table of cases, and a few more for each format that a plugin adds."""
    yield from CASES
    for format in added_formats().values():
        w = weights(37, columns := 40 * format.block, format.name)
        yield from (Case("linear", floats(rows, columns), w) for rows in (1, 3, 19))
        yield Case("gather_rows", w, given([4, 0], "int32"), tolerance=FULL_PRECISION)
        yield from grids_of([format.name], math.lcm(64, format.block))


def check_case(backend: kp.Backend, case: Case, exhaustive: bool = False) -> Outcome:
    """A case is skipped if the backend lacks or declines it, or if its dtype is not installed.

    A grid is skipped if all its forms are. If `exhaustive`, it runs every form that is taken.
    """
    subject = Subject(backend)
    try:
        found = [attempt() for attempt in attempts(subject, case, exhaustive)]
        if not found:
            return Outcome("skipped", str(subject.refusal(case)))
    except Exception as error:
        return Outcome("failed", f"{type(error).__name__}: {error}")
    if failures := [each.detail for each in found if each.status == "failed"]:
        more = f" (and {len(failures) - 1} more)" * (len(failures) > 1)
        return Outcome("failed", failures[0] + more)
    return found[0] if len(found) == 1 else Outcome("passed", f"{len(found)} trials")


def example_calls(case: Case) -> list[kp.Call]:
    """The calls that a case makes, on host arrays."""
    subject = Subject(FALLBACK)
    if not isinstance(case, Grid):
        return Trial(subject, case).calls
    return [call for each, _ in case.cover(subject.takes) for call in subject.calls(each)]


def attempts(subject: Subject, case: Case, exhaustive: bool = False) -> Iterator[Attempt]:
    if not isinstance(case, Grid):
        if subject.takes(case):
            yield partial(_attempt, subject, case, "", (Trial.call, Trial.replay, Trial.repeat))
    elif subject.implements(case):
        seen: set[Hashable] = set()
        for each, form in case.cover(subject.takes, exhaustive):
            yield from _in_layouts(subject, each, form, seen, exhaustive)


def _in_layouts(
    subject: Subject, case: Case, form: Form, seen: set[Hashable], exhaustive: bool
) -> Iterator[Attempt]:
    """A form in the layouts that put something to the test that is not yet `seen`.

    The backend is not asked about each: dispatch too remembers its answer, whatever the strides.
    """

    def is_new(*covers: Hashable) -> bool:
        fresh = set(covers) - seen
        seen.update(fresh)
        return bool(fresh)

    def called(how: str, *arrangement: Any) -> Attempt:
        return partial(_attempt, subject, case, f"{case} with {how}: ", [Trial.call], *arrangement)

    arrays = {key: x for key, x in case.arguments.items() if isinstance(x, Input) and not x.format}
    strided = {"out": "swapped", **dict.fromkeys(arrays, "gaps")}
    is_strided = is_new(*product(strided, form.traits))
    if len(form.given) < 2 or not is_strided or exhaustive:
        yield partial(_attempt, subject, case, f"{case}: ", [Trial.replay])
    if is_strided or exhaustive:
        yield called("gaps in each input", strided)
    if is_new(("out", "shifted")):
        yield called("out shifted", {"out": "shifted"})
    for key, source in arrays.items():
        axes = min(sum(size > 1 for size in source.shape), 3)
        for layout in (each for each, least in _LAYOUTS.items() if axes >= least):
            if (key, layout) != ("out", "broadcast") and is_new((key, layout, axes)):
                yield called(f"argument {key} {layout}", {key: layout})
        if (key, axes) not in seen and subject.can_update(case, key) and is_new((key, axes)):
            yield called(f"argument {key} as out", {}, key)


def _attempt(
    subject: Subject,
    case: Case,
    title: str,
    ways: Sequence[Callable[[Trial], float]],
    *arrangement: Any,
) -> Outcome:
    try:
        with kp.using(subject.backend):
            trial = Trial(subject, case, *arrangement)
            return Outcome("passed", f"NMSE {max(way(trial) for way in ways):.1e}")
    except Mismatch as mismatch:
        return Outcome("failed", f"{title}{mismatch}")
    except Exception as error:
        return Outcome("failed", f"{title}{type(error).__name__}: {error}")
