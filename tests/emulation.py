"""Finds what tools/make-emulators has unpacked. A missing one fails a test, and never skips it."""

from pathlib import Path

EMULATORS = Path(__file__).parents[1] / ".emulators"


def qemu(architecture):
    program = EMULATORS / f"qemu-{architecture}"
    assert program.exists(), f"{program} is missing; `make test-slow` unpacks it"
    return program
