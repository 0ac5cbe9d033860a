"""The public operations. Each checks its arguments, works out its result's type, and dispatches."""

from kernport.operations.arithmetic import (
    add,
    divide,
    elementwise,
    exp,
    multiply,
    negative,
    sigmoid,
    silu,
    subtract,
    swiglu,
)
from kernport.operations.movement import cast, copy, gather_rows, scatter_rows
from kernport.operations.normalization import rms_norm, softmax
from kernport.operations.products import dot, gemm, gemv, linear
from kernport.operations.sequences import attention, rope

__all__ = [
    "add",
    "attention",
    "cast",
    "copy",
    "divide",
    "dot",
    "elementwise",
    "exp",
    "gather_rows",
    "gemm",
    "gemv",
    "linear",
    "multiply",
    "negative",
    "rms_norm",
    "rope",
    "scatter_rows",
    "sigmoid",
    "silu",
    "softmax",
    "subtract",
    "swiglu",
]
