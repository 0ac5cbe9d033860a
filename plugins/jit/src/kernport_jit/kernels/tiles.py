"""The pieces that matrix products and attention share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from kernport_jit.language import (
    Pointer,
    Span,
    Type,
    Value,
    Var,
    f32,
    f64,
    fma,
    spans,
    target,
    zeros,
)

CACHE_LINE = 64
#: The most terms that are added one by one in float32. Where their rounding errors all have one
#: sign, they come to 1e-5 of the sum. Longer sums are made of such chains.
CHAIN = 512
#: The most chains that one launch of a product adds up.
MOST_CHAINS = 256

#: One vector for each row of activations and each panel of weights.
Sums: TypeAlias = list[list[Value]]


class Tile(NamedTuple):
    """The results that stay in registers: so many rows, each of so many vectors."""

    rows: int
    panels: int


def even_share(count: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal pieces that hold at most so many, rounded up to a multiple."""
    share = -(-count // -(-count // most))
    return share + -share % multiple


def type_of_sum(terms: int) -> Type:
    """For a kernel that adds all its terms one by one."""
    return f32 if terms <= CHAIN else f64


class Accumulators:
    """A tile of sums that stays in registers round a loop."""

    def __init__(self, initial: Sums) -> None:
        self._variables = [[Var(each) for each in row] for row in initial]

    @property
    def sums(self) -> Sums:
        return [[each.value for each in row] for row in self._variables]

    @sums.setter
    def sums(self, new: Sums) -> None:
        for variables, values in zip(self._variables, new, strict=True):
            for variable, value in zip(variables, values, strict=True):
                variable.value = value

    def add(self, more: Sums) -> None:
        rows = zip(self.sums, more, strict=True)
        self.sums = [[a + b for a, b in zip(*pair, strict=True)] for pair in rows]

    @classmethod
    @contextmanager
    def over(cls, memory: Pointer, tile: Tile, lanes: int, pitch: int) -> Iterator["Accumulators"]:
        """Load a tile whose rows are `pitch` elements apart, and store it again at the end."""
        places = [
            [Span(row * pitch + panel * lanes, lanes) for panel in range(tile.panels)]
            for row in range(tile.rows)
        ]
        yield (totals := cls([[memory[place] for place in row] for row in places]))
        for row, sums in zip(places, totals.sums, strict=True):
            for place, value in zip(row, sums, strict=True):
                memory[place] = value


def add_outer_product(totals: Sums, column: Sequence[Pointer], vectors: Sequence[Value]) -> Sums:
    """totals[r][p] + column[r] * vectors[p]: the step of every floating-point tile."""
    return [
        [fma(x, vector, total) for vector, total in zip(vectors, row, strict=True)]
        for x, row in zip((pointer[0] for pointer in column), totals, strict=True)
    ]


def dot_rows(
    vectors: Sequence[Pointer], rows: Sequence[Pointer], width: Value, ahead: Sequence[Pointer] = ()
) -> list[Value]:
    """For each of a few vectors, its products with `side` rows, one in each lane.

    `ahead` are rows to bring into cache meanwhile.
    """
    sums: Sums = [[] for _ in vectors]
    at_once = {1: 8, 2: 4, 3: 4}.get(len(vectors), 2)  # Eight to twelve sums fit any registers.
    for first in range(0, len(rows), at_once):
        some = rows[first : first + at_once]
        totals = Accumulators([[zeros(target().lanes)] * len(some)] * len(vectors))
        for span in spans(width):
            loaded = [row[span] for row in some]
            totals.sums = [
                [fma(w, x, total) for w, total in zip(loaded, row, strict=True)]
                for x, row in zip((each[span] for each in vectors), totals.sums, strict=True)
            ]
            for row in ahead[first // at_once :: -(-len(rows) // at_once)]:
                (row + span.start).prefetch()
        sums = [before + new for before, new in zip(sums, totals.sums, strict=True)]
    return [target().sum_each(each) for each in sums]
