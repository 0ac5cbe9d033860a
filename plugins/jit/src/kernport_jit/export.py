"""Records a backend's launches for any of its instruction sets, and compiles them to one object."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

import kernport as kp
from kernport.export import Address, Exporter, Launch, Memory
from kernport_jit import compiler
from kernport_jit.backend import CpuBackend, Portable
from kernport_jit.isa import Isa
from kernport_jit.kernel import Kernel, Routine, Signature, address_of, encode
from kernport_jit.library import Library, object_code, object_file
from kernport_jit.runtime.batch import Batch


class StandIn(Library):
    """Has launches planned for another machine, and compiles those that must run now for this one.

    They are the ones that pack weights. Of the target they may know `lanes` and their arguments.
    """

    def load(self, routine: Routine, signature: Signature) -> int:
        here = replace(Portable().library.isa, lanes=self.isa.lanes)
        return compiler.link(*object_code(here, routine, signature))

    def workers(self, threads: int) -> int:
        return 0  # A worker would keep this library's loop for the life of the process.


class Transcript(Batch):
    """The launches of one call, with their arrays where the exported program will have them."""

    def __init__(self, library: Library, memory: Memory, call: kp.Call) -> None:
        super().__init__(library)
        self.entries: list[tuple[Kernel, Signature, int, list[int | Address]]] = []
        self._memory = memory
        self._operands = [x for x in call.operands if isinstance(x, np.ndarray)]

    def launch(self, kernel: Kernel, tasks: int, cost: float, *arguments: Any) -> None:
        signature, words, addresses = encode(arguments)
        arrays = (x for x in arguments if isinstance(x, np.ndarray))
        placed = dict(zip(addresses, map(self._locate, arrays), strict=True))
        self.entries.append(
            (kernel, signature, tasks, [placed.get(at, word) for at, word in enumerate(words)])
        )

    def distance(self, origin: kp.Array, constant: kp.Array) -> int:
        return -self._locate(origin).offset + self._locate(constant).offset

    def _locate(self, array: kp.Array) -> Address:
        """A kernel may reach beyond a view of an operand, which therefore moves whole."""
        low, high = byte_bounds(array)
        for operand in self._operands:
            if (bounds := byte_bounds(operand))[0] <= low and high <= bounds[1]:
                region, offset = self._memory.locate(operand)
                return Address(region, offset + address_of(array) - address_of(operand))
        # Temporaries come and go in nested scopes, so the scratch region is a stack of them.
        return self._memory.locate(array, self._lent)


class CpuExporter(Exporter):
    def __init__(self, backend: CpuBackend, isa: Isa) -> None:
        self.name, self.triple = isa.name, isa.triple or compiler.host_triple()
        self.check = backend.processor_check(isa)
        self._backend = backend.compiling_for(isa)
        if isa.triple:
            self._backend.library = StandIn(isa)
        self._functions: dict[tuple[Routine, Signature], str] = {}

    def launches(self, call: kp.Call, memory: Memory) -> list[Launch]:
        method = getattr(self._backend, call.operation)
        if not getattr(method, "recordable", False):
            raise kp.Unsupported(f"{call.operation} has no kernel")
        if reason := self._backend.declines(call):
            raise kp.Unsupported(f"in {call.operation}, {reason}")
        transcript = Transcript(self._backend.library, memory, call)
        transcript.capture(partial(method, *call.arguments, out=call.out))
        return [
            Launch(self._name(kernel, signature), tasks, words)
            for kernel, signature, tasks, words in transcript.entries
        ]

    def object_code(self, prefix: str) -> bytes:
        functions = {prefix + name: variant for variant, name in self._functions.items()}
        return object_file(self._backend.library.isa, functions)

    def _name(self, kernel: Kernel, signature: Signature) -> str:
        name = f"{kernel.name}_{len(self._functions)}"
        return self._functions.setdefault((kernel, signature), name)
