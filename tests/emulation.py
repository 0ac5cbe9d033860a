"""Runs the real plugins in what tools/make-emulators has unpacked.

A missing tool fails a test, and never skips it.
"""

import json
import os
import threading
import zipfile
from dataclasses import dataclass
from functools import cache

import kernport as kp
from tests import emulated_check
from tests.distributions import ROOT, new_folder, wheel_of
from tests.helpers import nmse, run
from tests.plugins.llm.tiny import Tiny

EMULATORS = ROOT / ".emulators"
NEUTRAL_PROJECTS = "core", "plugins/jit", "plugins/graph", "plugins/llm"

#: The tiny Llamas' formats, and the NMSE that their logits may have against this machine's.
TOLERANCES = {"q4_0": 1e-4, "q8_0": 1e-4, "f16": 1e-6}

_preparing = threading.Lock()  # Tests may run several checks at once.


def qemu(architecture):
    return _unpacked(f"qemu-{architecture}")


def python_of(machine):
    """The Python of "arm" or "rvv". It takes its processor from QEMU_CPU."""
    return _unpacked(f"{machine}/usr/bin/py")


def _unpacked(name):
    assert (EMULATORS / name).exists(), (
        f"{EMULATORS / name} is missing; `make test-slow` unpacks it"
    )
    return EMULATORS / name


@cache
def _installed(project):
    with zipfile.ZipFile(wheel_of(project)) as wheel:
        wheel.extractall(folder := new_folder())
    return str(folder)


def python_path(*plugins):
    """A PYTHONPATH with the wheels of the neutral projects and of these, entry points and all."""
    with _preparing:
        return os.pathsep.join(map(_installed, (*NEUTRAL_PROJECTS, *plugins)))


@cache
def tiny_llamas():
    folder = new_folder()
    for format in TOLERANCES:
        Tiny().write_gguf(folder / f"{format}.gguf", format)
    return folder


@cache
def _logits_here(*backends):
    with kp.using(*backends):
        return emulated_check.all_logits(tiny_llamas())


@dataclass(frozen=True)
class Report:
    backend: str  # the one that multiplies quantized weights, and that the suite ran on
    tier: str
    features: list[str]
    reasons: dict[str, str | None]
    outcomes: list[tuple[str, str, str]]  # case, status, detail
    logits: dict[str, list[list[float]]]  # under names such as "q4_0 decode"
    imported_llvm: bool

    def cases(self, status):
        return [(case, detail) for case, found, detail in self.outcomes if found == status]

    def wrong_logits(self):
        """The NMSE of each pass that strays from this machine's."""
        # The fallback does not round activations, so it is compared with itself.
        compiled = [each.name for each in kp.backends() if each.available]
        wanted = _logits_here(*(["fallback"] if self.backend == "fallback" else compiled))
        errors = {name: nmse(self.logits[name], rows) for name, rows in wanted.items()}
        return {name: e for name, e in errors.items() if not e <= TOLERANCES[name.split()[0]]}


def check(machine, cpu, *plugins, start=0, step=1, llamas=True, **variables):
    """Run `TABLE[start::step]`, or none if `step` is 0, and the tiny Llamas on an emulated CPU.

    `plugins` are project folders, and `variables` go into the environment.
    """
    with _preparing:
        models = tiny_llamas() if llamas else new_folder()
    done = run(
        *(python_of(machine), "-P", "-W", "error", emulated_check.__file__, models, start, step),
        QEMU_CPU=cpu,
        PYTHONPATH=python_path(*plugins),
        **variables,
    )
    return Report(**json.loads(done.stdout))
