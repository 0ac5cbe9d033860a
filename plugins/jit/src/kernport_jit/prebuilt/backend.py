"""Runs a fixed set of kernels, by narrowing every call down to the variants that were built."""

import ctypes
import inspect
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import kernport as kp
from kernport.calls import ARRAY_TYPES
from kernport.dtypes import widened
from kernport_jit.backend import CpuBackend
from kernport_jit.cache import package_digest
from kernport_jit.isa import Isa
from kernport_jit.kernel import Kernel, Routine, Signature
from kernport_jit.kernels.elementwise import IDENTITY, copy, evaluate
from kernport_jit.kernels.formulas import Formula, Walk
from kernport_jit.language import Stored
from kernport_jit.library import Library, symbol
from kernport_jit.prebuilt.chain import launch_chain
from kernport_jit.runtime.batch import Batch


def library_file(folder: Path, isa: Isa) -> Path:
    """Named after the layouts that it depends on: its source's, and that of Python's objects."""
    packages = "kernport_jit", type(isa).__module__.partition(".")[0]
    digest = "".join(str(package_digest(name))[:8] for name in packages)
    return folder / f"{isa.name}-{digest}-{object.__basicsize__}.so"


class SharedLibrary(Library):
    def __init__(self, isa: Isa, folder: Path) -> None:
        super().__init__(isa)
        if not (file := library_file(folder, isa)).exists():
            raise kp.Unsupported(
                "it holds no kernels built from the installed kernport-jit; "
                "build its wheel from the same source, on a machine that has LLVM"
            )
        try:
            self._handle = ctypes.CDLL(str(file))
        except OSError as error:
            raise kp.Unsupported(f"its kernels do not load: {error}") from error

    def load(self, routine: Routine, signature: Signature) -> int:
        function = getattr(self._handle, symbol(self.isa, routine, signature), None)
        if function is None:
            raise kp.Unsupported(f"{routine.name} was not built for these arguments")
        return ctypes.cast(function, ctypes.c_void_p).value or 0


class WideningBatch(Batch):
    """Gives kernels float32 copies of narrow arrays, and turns expressions into chains."""

    def fuses(self, formula: Formula, out: kp.Array) -> bool:
        plain = formula.expression is IDENTITY and formula.walks == (Walk.DENSE,)
        return out.dtype == np.int32 or (plain and out.dtype == np.float32)

    def launch(self, kernel: Kernel, tasks: int, cost: float, *arguments: Any) -> None:
        if kernel is evaluate:
            formula, _, *arrays = arguments
            launch_chain(self, cost, formula, *arrays)
            return
        given = list(arguments)
        for index in _convertible(kernel):
            x = given[index]
            if isinstance(x, np.ndarray) and widened(x.dtype) != x.dtype:
                given[index] = self.temporary(x.shape, np.float32)
                if index < len(given) - 1:
                    copy(self, x, given[index])
        super().launch(kernel, tasks, cost, *given)
        if given[-1] is not arguments[-1]:
            copy(self, given[-1], arguments[-1])


@cache
def _convertible(kernel: Kernel) -> list[int]:
    _task, *parameters = inspect.signature(kernel.function).parameters.values()
    return [index for index, each in enumerate(parameters) if each.annotation != Stored]


class PrebuiltBackend(CpuBackend):
    """Its `folder` holds what `build_libraries` wrote."""

    folder: Path

    def open_library(self, isa: Isa) -> Library:
        return SharedLibrary(isa, self.folder)

    def compiling_for(self, isa: Isa) -> CpuBackend:
        return CpuBackend(isa)

    def roofs(self) -> dict[str, float]:
        return {}

    def recording(self) -> Batch:
        return WideningBatch(self.library)

    def declines(self, call: kp.Call) -> str | None:
        """Captures the call on arrays that are never touched, to see that it finds its kernels.

        Which those are depends on strides, so the first two arrays come in both orders.
        """
        if reason := super().declines(call):
            return reason
        method = partial(getattr(self, call.operation), out=np.empty(call.shape, call.dtype))
        for orders in map(list, product("CF", repeat=2)):
            blanks = [
                np.empty(x.shape, x.dtype, orders.pop() if orders else "C")  # type: ignore[call-overload]
                if isinstance(x, ARRAY_TYPES)
                else x
                for x in call.arguments
            ]
            try:
                self.recording().capture(partial(method, *blanks))
            except kp.Unsupported as lack:
                return str(lack)
        return None
