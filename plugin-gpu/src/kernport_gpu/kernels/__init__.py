"""The kernels. Beside each is the function that chooses its tiles and launches it."""

from kernport_gpu.kernels.attention import attention
from kernport_gpu.kernels.elementwise import concat, copy, elementwise, rope
from kernport_gpu.kernels.normalization import normalize, softmax
from kernport_gpu.kernels.products import expert_linear, gemm, linear, shared_linear
from kernport_gpu.kernels.reductions import reduce, top_k
from kernport_gpu.kernels.rows import gather_along, gather_rows, scatter_rows
from kernport_gpu.launching import current_queue

__all__ = [
    "attention",
    "concat",
    "copy",
    "current_queue",
    "elementwise",
    "expert_linear",
    "gather_along",
    "gather_rows",
    "gemm",
    "linear",
    "normalize",
    "reduce",
    "rope",
    "scatter_rows",
    "shared_linear",
    "softmax",
    "top_k",
]
