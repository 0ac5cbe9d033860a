"""Operations across the lanes of vectors."""

from collections.abc import Callable, Sequence

from kernport_jit.language.context import lowering
from kernport_jit.language.values import Value


def reduce(combine: Callable[[Value, Value], Value], x: Value, lanes: int = 1) -> Value:
    """Combine the two halves of a vector until it has this many lanes."""
    while x.lanes > lanes:
        x = combine(x[: x.lanes // 2], x[x.lanes // 2 :])
    return x


def add_lanes(x: Value, lanes: int = 1) -> Value:
    return reduce(Value.__add__, x, lanes)


def add_lanes_unordered(x: Value) -> Value:
    """The sum of a float vector by the target's own reduction, in whatever order that takes."""
    return Value(x.type.times(1), lowering().sum_lanes(x.type, x.node))


def add_pairs(x: Value) -> Value:
    return x[0::2] + x[1::2]


def concatenate(parts: Sequence[Value]) -> Value:
    """Join a power of two of vectors, all of one type."""
    if len(parts) == 1:
        return parts[0]
    first, second = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return first.shuffle(range(2 * first.lanes), second)


def split(x: Value, lanes: int) -> list[Value]:
    return [x[start : start + lanes] for start in range(0, x.lanes, lanes)]


def transpose(rows: Sequence[Value]) -> list[Value]:
    """The columns of a matrix that has a power of two of rows."""
    count, width = len(rows), rows[0].lanes
    zipped = [lane + half for lane in range(width) for half in (0, width)]
    for _ in range(count.bit_length() - 1):
        pairs = zip(rows[: count // 2], rows[count // 2 :], strict=True)
        rows = [a.shuffle(zipped[at : at + width], b) for a, b in pairs for at in (0, width)]
    if width < count:
        return [
            concatenate(rows[at : at + count // width]) for at in range(0, count, count // width)
        ]
    return [column for row in rows for column in split(row, count)]


def add_each(vectors: Sequence[Value]) -> Value:
    """The sum of each vector, given as many vectors as each has lanes."""
    while len(vectors) > 1:
        vectors = [add_pairs(concatenate(vectors[at : at + 2])) for at in range(0, len(vectors), 2)]
    return vectors[0]
