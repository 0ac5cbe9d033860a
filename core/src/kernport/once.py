"""What a process has one of, made at first use."""

from collections.abc import Callable
from functools import _lru_cache_wrapper, cache, wraps
from typing import TypeVar

from kernport.interrupts import uninterrupted

T = TypeVar("T")


def once(make: Callable[[], T]) -> "_lru_cache_wrapper[T]":
    """As `functools.cache`, but threads that race all get the same result: the first.

    A lock could deadlock with those of the modules that `make` imports, or be held at a fork.
    """
    made: list[T] = []

    @cache  # Which answers quicker than any Python function.
    @wraps(make)
    def first() -> T:
        if not made:
            with uninterrupted():
                made.append(make())
        return made[0]

    def forget(clear: Callable[[], None] = first.cache_clear) -> None:
        made.clear()
        clear()

    vars(first)["cache_clear"] = forget
    return first
