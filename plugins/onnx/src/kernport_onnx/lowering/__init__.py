"""ONNX operators in terms of kernport's operations. They are plain: the graph's passes fuse."""

from kernport_onnx.lowering import (  # noqa: F401  Each registers its operators.
    attention,
    casts,
    control,
    convolution,
    creation,
    elementwise,
    indexing,
    ml,
    normalization,
    pooling,
    products,
    quantization,
    random,
    recurrent,
    reductions,
    regions,
    reshaping,
    resizing,
    sampling,
    sequences,
    signals,
    text,
)
from kernport_onnx.lowering.registry import LOWERINGS, Declined, Lowering

__all__ = ["LOWERINGS", "Declined", "Lowering"]
