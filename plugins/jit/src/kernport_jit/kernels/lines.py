"""Working along one axis, written once for both ways in which that axis can lie in memory.

`Rows` puts its lanes along a contiguous axis. `Columns` puts them across many lines at once, and
so still reads memory in order. A kernel says what happens at one place, and indexes with that.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

import kernport as kp
from kernport_jit.kernels.elementwise import dense_result, dense_rows
from kernport_jit.language import (
    Array,
    Pointer,
    Span,
    Type,
    Value,
    Var,
    any_lane,
    as_value,
    ceil_div,
    concatenate,
    constant,
    f32,
    is_finite,
    lane_numbers,
    largest,
    loop,
    loop_while,
    maximum,
    minimum,
    reduce,
    scratch,
    smallest,
    spans,
    target,
    where,
)
from kernport_jit.runtime.batch import Batch

# A long line is summed in blocks, or late terms would be lost in the total.
_BLOCK, _BLOCK_ROWS = 4096, 512
_COLUMNS = 2048


class Place(NamedTuple):
    row: Value
    span: Span


Term: TypeAlias = Callable[[Place], Value]


class Combine(NamedTuple):
    function: Callable[[Value, Value], Value]
    identity: float


SUM = Combine(Value.__add__, 0.0)
MAX, MIN = Combine(largest, -np.inf), Combine(smallest, np.inf)
#: Quicker than `MAX`, for kernels in which a NaN shows by itself.
PEAK = Combine(maximum, -np.inf)
_FIRST = Combine(minimum, np.inf)


def _carry(total: Value, block: Value) -> tuple[Value, Value]:
    """Kahan's step: the sum, and what rounding left out of it, with which the next block starts."""
    rounded = total + block
    return rounded, where(is_finite(rounded), block - (rounded - total), 0.0)


class Elements(Protocol):
    def __getitem__(self, at: Place) -> Value: ...
    def __setitem__(self, at: Place, value: Value) -> None: ...


class _Strip(NamedTuple):
    start: Pointer
    stride: Value | int = 0

    def __getitem__(self, at: Place) -> Value:  # type: ignore[override]
        return self.start.after(at.row * self.stride)[at.span]

    def __setitem__(self, at: Place, value: Value) -> None:
        self.start.after(at.row * self.stride)[at.span] = value


class Lines(ABC):
    """A task's share of the lines: `count` places of each, from `first` on.

    A statistic of each line, as `fold` and `derive` give it, is called with a place.
    """

    #: Which of the last axes the lines run along, and the places that make a task of a reduction.
    axis: int
    chunk: int

    def __init__(self, task: Value, x: Array, chunk: int | None = None) -> None:
        self._outer, self.part, self.first = task, as_value(0), as_value(0)
        self.count = length = x.shape[self.axis]
        if chunk:
            self._outer, self.part = divmod(task, ceil_div(length, chunk))
            self.first = self.part * chunk
            self.count = minimum(length - self.first, chunk)

    @classmethod
    @abstractmethod
    def tasks(cls, x: kp.Array, chunk: int | None = None) -> int: ...

    @abstractmethod
    def of(self, array: Array) -> Elements: ...

    @abstractmethod
    def along(self, vector: Array) -> Term:
        """A vector with one element for each place, the same for every line."""

    @abstractmethod
    def find(self, holds: Term) -> Term:
        """The first place where a condition holds, as a float counted from `first`."""

    @abstractmethod
    def places(self) -> Iterator[Place]: ...

    @abstractmethod
    def fold(self, combine: Combine, term: Term, element: Type = f32) -> Term: ...

    @abstractmethod
    def derive(self, function: Term) -> Term:
        """A statistic computed from others."""

    @abstractmethod
    def any(self, statistic: Term) -> Value:
        """Whether it holds for any of the task's lines."""

    @abstractmethod
    def store(self, out: Array, statistic: Term) -> None:
        """Write it at this task's `part` of the axis."""


class Rows(Lines):
    axis, chunk = -1, 8192

    @classmethod
    def tasks(cls, x: kp.Array, chunk: int | None = None) -> int:
        length = x.shape[-1]
        return int(x.size // length * -(-length // (chunk or length)))

    def of(self, array: Array) -> Elements:
        return _Strip(array.row(self._outer) + self.first)

    def along(self, vector: Array) -> Term:
        return _Strip(vector.data + self.first).__getitem__

    def find(self, holds: Term) -> Term:
        lanes, start, missed = 2 * target().lanes, Var(0), Var(as_value(0) == 0)
        for _ in loop_while(lambda: missed.value & (start.value + lanes <= self.count)):
            missed.value = ~any_lane(holds(Place(as_value(0), Span(start.value, lanes))))
            start.value += lanes  # Whatever the test says, or each load would wait for it.
        start.value -= where(missed.value, 0, lanes)
        found = holds(Place(as_value(0), Span.before(self.count, start.value, lanes)))
        place = reduce(minimum, where(found, lane_numbers(lanes, f32), np.inf))
        return lambda _: place + start.value.to(f32)

    def places(self) -> Iterator[Place]:
        return (Place(as_value(0), span) for span in spans(self.count, unroll=2))

    def fold(self, combine: Combine, term: Term, element: Type = f32) -> Term:
        function, lanes = combine.function, target().lanes
        total, block = (Var(constant(element.times(lanes), combine.identity)) for _ in range(2))
        for start in loop(0, self.count, _BLOCK):
            for span in spans(minimum(self.count - start, _BLOCK), unroll=4):
                terms = term(Place(as_value(0), span._replace(start=start + span.start)))
                block.value = function(
                    reduce(function, span.fill(terms, combine.identity), lanes), block.value
                )
            if combine is SUM:
                total.value, block.value = _carry(total.value, block.value)
        result = reduce(function, (total if combine is SUM else block).value)
        return lambda _: result

    def derive(self, function: Term) -> Term:
        result = function(Place(as_value(0), Span(0, 1)))
        return lambda _: result

    def any(self, statistic: Term) -> Value:
        return statistic(Place(as_value(0), Span(0, 1)))

    def store(self, out: Array, statistic: Term) -> None:
        out.row(self._outer)[self.part] = statistic(Place(as_value(0), Span(0, 1)))


class Columns(Lines):
    axis, chunk = -2, 128

    def __init__(self, task: Value, x: Array, chunk: int | None = None) -> None:
        self._most = columns = self._columns(chunk)
        rest, block = divmod(task, ceil_div(x.shape[-1], columns))
        super().__init__(rest, x, chunk)
        self._column = block * columns
        self._width = minimum(x.shape[-1] - self._column, columns)

    @staticmethod
    def _columns(chunk: int | None) -> int:
        """Whole lines are passed over several times, and fewer of them stay in cache."""
        return _COLUMNS if chunk else _COLUMNS // 8

    @classmethod
    def tasks(cls, x: kp.Array, chunk: int | None = None) -> int:
        *_, length, width = x.shape
        blocks = -(-length // (chunk or length)) * -(-width // cls._columns(chunk))
        return int(x.size // (length * width) * blocks)

    def of(self, array: Array) -> Elements:
        return _Strip(self._corner(array, self.first), array.strides[-2])

    def along(self, vector: Array) -> Term:
        return lambda at: vector.data[self.first + at.row]

    def find(self, holds: Term) -> Term:
        return self.fold(_FIRST, lambda at: where(holds(at), at.row.to(f32), np.inf))

    def places(self) -> Iterator[Place]:
        for index in loop(self.count):
            yield from (Place(index, span) for span in spans(self._width))

    def fold(self, combine: Combine, term: Term, element: Type = f32) -> Term:
        totals = self._keep(lambda at: constant(element.times(at.span.lanes), combine.identity))
        earlier, lanes = scratch(element, self._most), target().lanes
        for first in loop(0, self.count, _BLOCK_ROWS):
            stop = minimum(first + _BLOCK_ROWS, self.count)
            self._fold_rows(combine, term, totals, first, stop)
            if combine is SUM:
                for start in loop(0, where(self.count > _BLOCK_ROWS, self._width, 0), lanes):
                    span = Span(start, lanes)
                    total, rest = _carry(where(first == 0, 0.0, earlier[span]), totals[span])
                    earlier[span], totals[span] = total, where(stop == self.count, total, rest)
        return lambda at: totals[at.span._replace(mask=None)]

    def _fold_rows(
        self, combine: Combine, term: Term, totals: Pointer, begin: Value, end: Value
    ) -> None:
        # Several rows to a pass make as many streams, and fewer trips to the totals.
        in_fours = end - (end - begin) % 4
        for start, stop, step in (begin, in_fours, 4), (in_fours, end, 1):
            for first in loop(start, stop, step):
                for span in spans(self._width):
                    terms = concatenate([term(Place(first + row, span)) for row in range(step)])
                    whole, terms = (
                        span._replace(mask=None),
                        reduce(combine.function, terms, span.lanes),
                    )
                    totals[whole] = combine.function(terms, totals[whole])

    def derive(self, function: Term) -> Term:
        values = self._keep(function)
        return lambda at: values[at.span._replace(mask=None)]

    def any(self, statistic: Term) -> Value:
        found = Var(as_value(0) != 0)
        for span in spans(self._width):
            found.value |= any_lane(span.fill(statistic(Place(as_value(0), span)), False))
        return found.value

    def store(self, out: Array, statistic: Term) -> None:
        for span in spans(self._width):
            self._corner(out, self.part)[span] = statistic(Place(as_value(0), span))

    def _corner(self, array: Array, index: Value) -> Pointer:
        return (array.row(self._outer, inner=2) + self._column).after(index * array.strides[-2])

    def _keep(self, function: Term) -> Pointer:
        for start in loop(0, self._width, target().lanes):
            value = function(Place(as_value(0), span := Span(start, target().lanes)))
            kept = scratch(value.type.times(1), self._most)
            kept[span] = value
        return kept


@contextmanager
def arranged(
    batch: Batch, x: kp.Array, axis: int, out: kp.Array
) -> Iterator[tuple[type[Lines], kp.Array, kp.Array]]:
    """The kind of lines that suits x, and views of x and `out` with their axes to match."""
    if x.flags.c_contiguous and out.flags.c_contiguous:
        outer = int(np.prod(x.shape[:axis]))
        x, out = (each.reshape(outer, each.shape[axis], -1) for each in (x, out))
        axis = 1
    others = [each for each in range(x.ndim) if each != axis]
    across = [each for each in others if x.strides[each] == x.itemsize and x.shape[each] > 1][-1:]
    order = [*(each for each in others if each not in across), axis, *across]
    with dense_result(batch, out.transpose(order)) as result:
        yield Columns if across else Rows, dense_rows(batch, x.transpose(order)), result
