"""What a GPU's driver can report."""

from kernport import KernportError, Unsupported

FORKED = "a GPU opened before a fork is lost to the child; use spawn"


class Absent(Unsupported):
    """The vendor's driver is not installed."""


class DriverError(KernportError, RuntimeError):
    """A call of the driver failed."""


class OutOfMemory(DriverError, MemoryError):
    """The GPU has no room. Nothing else is harmed, and smaller requests go on working."""
