"""ONNX operators in terms of kernport's operations. They are plain: the graph's passes fuse."""

from kernport_onnx.lowering import (  # noqa: F401  Each registers its operators.
    attention,
    control,
    creation,
    elementwise,
    images,
    indexing,
    normalization,
    products,
    quantization,
    recurrent,
    reductions,
    reshaping,
    resizing,
    sequences,
    signals,
)
from kernport_onnx.lowering.registry import LOWERINGS, Declined, Lowering

__all__ = ["LOWERINGS", "Declined", "Lowering"]
