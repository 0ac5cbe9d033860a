"""Builds the shared libraries. It needs llvmlite, and the linker in the ziglang package."""

import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import kernport as kp
from kernport.conformance import CASES, example_calls
from kernport_jit.isa import Isa
from kernport_jit.kernel import Routine, Signature
from kernport_jit.library import Library, object_code
from kernport_jit.prebuilt.backend import PrebuiltBackend, library_file
from kernport_jit.runtime.cpython import fingerprint
from kernport_jit.runtime.relocation import relocate_and_run, relocate_and_run_briefly
from kernport_jit.runtime.scheduler import run, serve

RUNTIME = run, serve, relocate_and_run, relocate_and_run_briefly, fingerprint


class Catalog(Library):
    """Notes the routines that are asked for, and runs none."""

    def __init__(self, isa: Isa) -> None:
        super().__init__(isa)
        self.wanted: list[tuple[Routine, Signature]] = []

    def load(self, routine: Routine, signature: Signature) -> int:
        self.wanted.append((routine, signature))
        return 1

    def run(self, *_: object) -> int:
        return 0


class Cataloguer(PrebuiltBackend):
    """Takes every call that a prebuilt backend could, and notes the kernels that it needs."""

    name = "cataloguer"
    library: Catalog

    def open_library(self, isa: Isa) -> Catalog:
        return Catalog(isa)


def catalog(isa: Isa) -> list[tuple[Routine, Signature]]:
    """What the conformance suite launches. So a kernel with a case is built, and only then."""
    backend = Cataloguer(isa)
    for call in (call for case in CASES for call in example_calls(case)):
        if backend.implements(call.operation):
            backend.declines(call)
    return [*((each, ()) for each in RUNTIME), *backend.library.wanted]


def build_libraries(folder: Path, isas: Iterable[Isa], extras: Sequence[Routine] = ()) -> None:
    """Write one library for each instruction set. `extras` must be importable by their names."""
    folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(kp.get_threads(), get_context("spawn")) as pool:
        list(pool.map(partial(_build_library, folder, extras), isas))


def _build_library(folder: Path, extras: Sequence[Routine], isa: Isa) -> None:
    with tempfile.TemporaryDirectory() as objects:
        files = []
        for routine, signature in [*catalog(isa), *((each, ()) for each in extras)]:
            name, code = object_code(isa, routine, signature)
            files.append(Path(objects, f"{name}.o"))
            files[-1].write_bytes(code)
        linker = [sys.executable, "-m", "ziglang", "ld.lld", "-shared", "--no-undefined"]
        subprocess.run(
            [*linker, "-z", "noexecstack", "-o", library_file(folder, isa), *files], check=True
        )
