"""The kernel language, workers and portable CPU kernels of kernport."""

from kernport_jit.backend import CpuBackend
from kernport_jit.isa import Isa
from kernport_jit.kernel import Kernel
from kernport_jit.kernels.dot import Dot
from kernport_jit.kernels.formats import Block, BlockFormat
from kernport_jit.kernels.tiles import Tile

__all__ = ["Block", "BlockFormat", "CpuBackend", "Dot", "Isa", "Kernel", "Tile"]
