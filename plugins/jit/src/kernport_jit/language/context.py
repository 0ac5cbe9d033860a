"""The kernel being built. Only building needs LLVM, so the language can be imported without it."""

from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernport_jit.isa import Isa
    from kernport_jit.lowering import Lowering

building: "ContextVar[Lowering]" = ContextVar("building")


def lowering() -> "Lowering":
    return building.get()


def target() -> "Isa":
    """The instruction set that the kernel is being built for."""
    return building.get().isa
