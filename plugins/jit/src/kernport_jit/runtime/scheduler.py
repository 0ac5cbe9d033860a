"""The compiled loops that share launches among threads, with the GIL released.

The caller deals a launch's tasks out in equal runs, so that a thread meets the same data each time
and reads it in order. A thread that has finished its own run takes from the others'. The caller so
waits only for tasks that a worker has claimed, never for a worker to arrive.
"""

from enum import IntEnum

from kernport_jit.kernel import Routine
from kernport_jit.language import (
    Pointer,
    Value,
    Var,
    as_value,
    call,
    finish,
    i32,
    i64,
    loop,
    loop_while,
    maximum,
    minimum,
    target,
    when,
)


class Launch(IntEnum):
    """The words of one launch. `GRAIN` is the fewest tasks that are worth another thread."""

    FUNCTION, START, STOP, GRAIN, WORDS, ARGUMENTS = range(6)


class Shared(IntEnum):
    """The words of the pool. Those that threads contend for have 128 bytes to themselves."""

    #: How many workers may help, the lock that the caller sleeps on, and CPython's lock functions.
    HELPERS, FINISHED, ACQUIRE, RELEASE = range(4)
    THREADS, GRAIN, LAUNCH = range(16, 19)
    UNFINISHED, FAULT = range(32, 34)
    BUSY = 48
    SEATS = 64


class Seat(IntEnum):
    """The words of one thread. The caller has the first seat."""

    UNCLAIMED, STOP, LOCK, ASLEEP = range(4)
    WORDS = 16


#: Added to the count of unfinished tasks, so that whoever ends the last one wakes the caller.
_CALLER_SLEEPS = 1 << 62


@Routine
def run(launches: Pointer, words: Value, pool_location: Value) -> None:
    finish(run_launches(launches, words, pool_location))


def run_launches(launches: Pointer, words: Value, pool_location: Value) -> Value:
    """Run launches in order. Returns 0, or one more than the offset of the first that faults."""
    pool = Pointer.at(pool_location, i64)
    has_pool = Var(pool_location != 0)
    with when(has_pool.value):
        has_pool.value = (pool + Shared.BUSY).exchange(1) == 0

    at, status = Var(0), Var(0)
    for _ in loop_while(lambda: (at.value < words) & (status.value == 0)):
        launch, fault = launches + at.value, Var(0)
        tasks = launch[Launch.STOP] - launch[Launch.START]
        shared = has_pool.value & (tasks >= 2 * launch[Launch.GRAIN])
        with when(shared):
            fault.value = _share(pool, launch, tasks)
        with when(~shared):
            fault.value = _execute(launch, launch[Launch.START], launch[Launch.STOP])
        with when(fault.value != 0):
            status.value = at.value + 1
        at.value += launch[Launch.WORDS]

    with when(has_pool.value):
        (pool + Shared.BUSY).exchange(0)
    return status.value


@Routine
def serve(pool: Pointer, thread: Value, _: Value) -> None:
    """A worker's life: help while there is work, spin for a while, then sleep until woken."""
    seat = _seat(pool, thread)
    for _life in loop_while(lambda: as_value(0) == 0):
        idle = Var(0)
        for _turn in loop_while(lambda: idle.value < target().spins):  # noqa: B023
            with when((seat + Seat.UNCLAIMED).load_atomic() > 0):
                _help(pool, thread)
                idle.value = 0
            target().relax()
            idle.value += 1
        # A launch dealt at this very moment loses our help, and nothing else.
        (seat + Seat.ASLEEP).exchange(1)
        _sleep(pool, seat[Seat.LOCK])


def _execute(launch: Pointer, start: Value, stop: Value) -> Value:
    return call(launch[Launch.FUNCTION], i64, (launch + Launch.ARGUMENTS).location, start, stop)


def _share(pool: Pointer, launch: Pointer, tasks: Value) -> Value:
    threads = minimum(pool[Shared.HELPERS] + 1, tasks // launch[Launch.GRAIN])
    pool[Shared.LAUNCH], pool[Shared.GRAIN] = launch.location, launch[Launch.GRAIN]
    pool[Shared.THREADS], pool[Shared.UNFINISHED], pool[Shared.FAULT] = threads, tasks, 0
    for thread in loop(threads):
        seat, start, stop = (
            _seat(pool, thread),
            *(tasks * (thread + end) // threads for end in (0, 1)),
        )
        seat[Seat.STOP] = launch[Launch.START] + stop
        (seat + Seat.UNCLAIMED).exchange(stop - start)
        with when((seat + Seat.ASLEEP).load_atomic() != 0):
            (seat + Seat.ASLEEP).exchange(0)
            _wake(pool, seat[Seat.LOCK])
    _help(pool, as_value(0))

    unfinished, spins = pool + Shared.UNFINISHED, Var(target().spins)
    for _ in loop_while(lambda: (unfinished.load_atomic() != 0) & (spins.value > 0)):
        target().relax()
        spins.value -= 1
    with when(spins.value == 0):  # The worker may be waiting for our core.
        left = unfinished.fetch_add(_CALLER_SLEEPS)
        with when(left != 0):
            _sleep(pool, pool[Shared.FINISHED])
    return pool[Shared.FAULT]


def _help(pool: Pointer, thread: Value) -> None:
    """Claims shrink as a run nears its end, so that all threads finish together."""
    threads, done = pool[Shared.THREADS], Var(0)
    for turn in loop(threads):
        seat = _seat(pool, (thread + turn) % threads)
        left = Var((unclaimed := seat + Seat.UNCLAIMED).load_atomic())
        for _ in loop_while(lambda: left.value > 0):  # noqa: B023
            count = minimum(left.value, maximum(left.value // 3, pool[Shared.GRAIN]))
            with when(unclaimed.compare_exchange(left.value, left.value - count) == left.value):
                # Only a claim keeps the launch from being replaced, so read it only now.
                launch, start = Pointer.at(pool[Shared.LAUNCH], i64), seat[Seat.STOP] - left.value
                with when(_execute(launch, start, start + count) != 0):
                    pool[Shared.FAULT] = 1
                done.value += count
            left.value = unclaimed.load_atomic()
    with when(done.value > 0):
        unfinished = (pool + Shared.UNFINISHED).fetch_add(-done.value) - done.value
        with when(unfinished == _CALLER_SLEEPS):
            _wake(pool, pool[Shared.FINISHED])


def _seat(pool: Pointer, thread: Value) -> Pointer:
    return pool + (Shared.SEATS + thread * Seat.WORDS)


def _sleep(pool: Pointer, lock: Value) -> None:
    """Never for a set time, which some systems round up to a millisecond or more."""
    forever, interruptible = as_value(-1), as_value(0, i32)
    call(pool[Shared.ACQUIRE], i32, lock, forever, interruptible)


def _wake(pool: Pointer, lock: Value) -> None:
    call(pool[Shared.RELEASE], None, lock)
