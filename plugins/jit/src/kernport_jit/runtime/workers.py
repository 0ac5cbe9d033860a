"""The process's one pool of workers: Python threads that enter `serve` and never come back."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import cffi

from kernport.interrupts import uninterrupted
from kernport.once import once
from kernport.settings import MAX_THREADS
from kernport_jit.runtime.cpython import location_of
from kernport_jit.runtime.scheduler import Seat, Shared

ffi = cffi.FFI()


@cache
@uninterrupted()  # cffi imports its parser, and locks it.
def callable_at(address: int) -> Any:
    """A compiled routine as a Python callable, which releases the GIL while it runs."""
    return ffi.cast("int64_t(*)(void *, int64_t, int64_t)", address)


def _cpython(name: str, signature: str = "void(*)(void)") -> Any:
    """CPython's raw locks and memory work on every platform, and without the GIL."""
    return ffi.cast(signature, location_of(name))


def _as_word(pointer: Any) -> int:
    return int(ffi.cast("intptr_t", pointer))


def _held_lock() -> int:
    lock = _cpython("PyThread_allocate_lock", "void *(*)(void)")()
    _cpython("PyThread_acquire_lock", "int(*)(void *, int)")(lock, 0)
    return _as_word(lock)


class Pool:
    """Its memory and locks are never freed, because workers outlive the interpreter."""

    def __init__(self) -> None:
        allocate = _cpython("PyMem_RawCalloc", "int64_t *(*)(size_t, size_t)")
        self._words = allocate(Shared.SEATS + MAX_THREADS * Seat.WORDS, 8)
        self._words[Shared.FINISHED] = _held_lock()
        self._words[Shared.ACQUIRE] = _as_word(_cpython("PyThread_acquire_lock_timed"))
        self._words[Shared.RELEASE] = _as_word(_cpython("PyThread_release_lock"))
        self._location = _as_word(self._words)
        self._threads, self._started = 1, 0
        self._resizing = threading.Lock()

    def staffed(self, threads: int, find_serve: Callable[[], int]) -> int:
        """The address of the pool, with so many threads to a launch, counting the caller's."""
        if threads != self._threads:
            with self._resizing, uninterrupted():
                # Where the system refuses another thread, the ones that we have do the work.
                with suppress(RuntimeError):
                    while self._started < threads - 1:
                        self._start_worker(callable_at(find_serve()))
                self._words[Shared.HELPERS] = min(threads - 1, self._started)
                self._threads = threads
        return self._location

    def _start_worker(self, loop: Any) -> None:
        index = self._started + 1
        self._words[Shared.SEATS + index * Seat.WORDS + Seat.LOCK] = _held_lock()
        name, arguments = f"kernport-{index}", (self._words, index, 0)
        threading.Thread(target=loop, name=name, args=arguments, daemon=True).start()
        self._started = index


@once
def pool() -> Pool:
    return Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.cache_clear)
