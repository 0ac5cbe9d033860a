"""The kernel language, workers and portable CPU kernels of kernport."""

from kernport_jit.backend import CpuBackend
from kernport_jit.isa import Dot, Isa, Tile
from kernport_jit.kernel import Kernel

__all__ = ["CpuBackend", "Dot", "Isa", "Kernel", "Tile"]
