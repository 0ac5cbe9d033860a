"""Finds the machine code of routines, and enters it."""

import hashlib
import os
import threading
from array import array
from collections.abc import Mapping
from functools import partial

from kernport.interrupts import uninterrupted
from kernport_jit.isa import Isa
from kernport_jit.kernel import Routine, Signature
from kernport_jit.runtime.scheduler import run, serve
from kernport_jit.runtime.workers import callable_at, ffi, pool

# LLVM is not reentrant, and a child forked while a thread is inside it could never compile.
_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling.release,
    )


class Library:
    """The routines of one instruction set, each compiled or read from the cache on first use."""

    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self._addresses: dict[tuple[Routine, Signature], int] = {}

    def address(self, routine: Routine, signature: Signature = ()) -> int:
        key = routine, signature
        if (found := self._addresses.get(key)) is None:
            with _compiling, uninterrupted():
                found = self._addresses[key] = self._addresses.get(key) or self.load(*key)
        return found

    def run(self, launches: "array[int]", threads: int) -> int:
        """One native call of the scheduler's `run`."""
        workers = self.workers(threads)
        return int(
            callable_at(self.address(run))(ffi.from_buffer(launches), len(launches), workers)
        )

    def workers(self, threads: int) -> int:
        """The address of the pool, or 0 to work alone."""
        return pool().staffed(threads, partial(self.address, serve)) if threads > 1 else 0

    def load(self, routine: Routine, signature: Signature) -> int:
        from kernport_jit import compiler

        return compiler.link(*object_code(self.isa, routine, signature))


def symbol(isa: Isa, routine: Routine, signature: Signature) -> str:
    """A name of its own for each variant of each routine."""
    function = routine.function
    description = repr((function.__module__, function.__qualname__, signature, isa))
    return f"{routine.name}_{hashlib.sha256(description.encode()).hexdigest()[:24]}"


def object_code(isa: Isa, routine: Routine, signature: Signature) -> tuple[str, bytes]:
    """The symbol and the code of one variant of a routine."""
    from kernport_jit import compiler

    name = symbol(isa, routine, signature)
    return name, object_file(compiler.linkable(isa), {name: (routine, signature)})


def object_file(isa: Isa, variants: Mapping[str, tuple[Routine, Signature]]) -> bytes:
    """The code of routines under these names, from the cache if it is there."""
    from kernport_jit import cache, compiler

    def build() -> bytes:
        bodies = {name: routine.body(signature) for name, (routine, signature) in variants.items()}
        with _compiling:
            return compiler.object_code(bodies, isa)

    symbols = {name: symbol(isa, *variant) for name, variant in variants.items()}
    constants = [isa, *(each for _, signature in variants.values() for each in signature)]
    classes = [each if isinstance(each, type) else type(each) for each in constants]
    classes = [each for each in classes if each.__module__ != "builtins"]
    # Some routines read Python's objects, whose header is longer in a free-threaded build.
    platform = isa.triple or compiler.host_triple(), object.__basicsize__
    return cache.cached(
        repr((symbols, isa, platform, compiler.VERSION)),
        [*(routine.function for routine, _ in variants.values()), Library, *classes],
        build,
    )
