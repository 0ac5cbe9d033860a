"""Finds the machine code of routines."""

import os
import threading

from kernport_jit.isa import Isa
from kernport_jit.kernel import Routine, Signature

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
            with _compiling:
                found = self._addresses[key] = self._addresses.get(key) or self.load(*key)
        return found

    def load(self, routine: Routine, signature: Signature) -> int:
        from kernport_jit import cache, compiler

        function, isa = routine.function, self.isa
        what = function.__module__, function.__qualname__, signature
        description = repr((what, isa, compiler.host_triple(), compiler.VERSION))
        classes = [type(each) for each in (self, isa, *signature)]
        definitions = [
            function,
            Library,
            *(each for each in classes if each.__module__ != "builtins"),
        ]
        code = cache.cached(
            description,
            definitions,
            lambda: compiler.object_code(routine.name, routine.body(signature), isa),
        )
        return compiler.link(routine.name, code)
