"""Run-time control flow. Python's own `for` and `if` run as the kernel is built, and so unroll.

A run-time loop must not be left by `break`, `continue` or `return`.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager

from kernport_jit.language.context import lowering, target
from kernport_jit.language.memory import Span
from kernport_jit.language.values import Operand, Value, Var, as_value


@contextmanager
def when(condition: Value, rare: bool = False) -> Iterator[None]:
    """A `rare` block is laid out of line, and the code round it gets the registers."""
    with lowering().when(condition.node, rare):
        yield


def loop_while(condition: Callable[[], Value]) -> Iterator[None]:
    with lowering().repeating(lambda: condition().node):
        yield


def loop(start: Operand, stop: Operand | None = None, step: Operand = 1) -> Iterator[Value]:
    """Like `range`, counting upwards."""
    index, end = (Var(0), start) if stop is None else (Var(start), stop)
    for _ in loop_while(lambda: index.value < end):
        yield index.value
        index.value += step


def spans(count: Operand, unroll: int = 1, lanes: int | None = None) -> Iterator[Span]:
    """Cover `count` elements with vectors. This is the one way in which kernels treat tails.

    The body is built once for each kind of span: `unroll` vectors at a time, then single vectors,
    then at most one that is masked.
    """
    lanes = lanes or target().lanes
    done = yield from whole_spans(count, unroll, lanes)
    with when(done < count):
        yield Span.before(count, done, lanes)


def whole_spans(
    count: Operand, unroll: int = 1, lanes: int | None = None
) -> Generator[Span, None, Value]:
    """`spans` without the masked one. It returns how many elements they cover."""
    lanes, start = lanes or target().lanes, Var(0)
    for width in dict.fromkeys([unroll * lanes, lanes]):
        for _ in loop_while(lambda: start.value + width <= count):  # noqa: B023
            yield Span(start.value, width)
            start.value += width
    return start.value


def barrier() -> None:
    """Keep LLVM from moving loads and stores past this point. It emits no instruction."""
    lowering().barrier()


def finish(status: Operand) -> None:
    """Return from the kernel at once."""
    lowering().finish(as_value(status).node)


def require(condition: Value) -> None:
    """Guard an index that comes from data. If it fails, the caller gets `OutOfRange`."""
    with when(~condition):
        finish(1)
