"""Making `Weights` from arrays."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernport import k_quants
from kernport.arguments import as_array, check_axes
from kernport.devices import Array
from kernport.dispatch import contained, dispatch, intercepting
from kernport.errors import DTypeError, ShapeError, Unsupported
from kernport.formats import WRITABLE, find_format
from kernport.ownership import frozen
from kernport.weights import Weights


def quantize_rows(x: Any, format: str, out: Array | None = None) -> Array:
    """Each row in the bytes of a format: just those of `gguf.quants`, where it writes that one."""
    x, layout = as_array("x", x), find_format(format)
    check_axes("x", x, "...", "columns")
    shape = *x.shape[:-1], layout.row_bytes(x.shape[-1])
    if not layout.encode and layout.name not in (*WRITABLE, *k_quants.ENCODERS):
        raise Unsupported(f"{layout.name} can be read but not written")
    return dispatch("quantize_rows", (x, layout.name), shape, np.dtype(np.uint8), out)


@contained
def quantize(matrix: Any, format: str) -> Weights:
    """Store a matrix in a block format such as "q4_k" or "q8_0", or as "f32", "f16" or "bf16"."""
    if (matrix := as_array("matrix", matrix)).ndim != 2:
        raise ShapeError(f"quantize needs a matrix, not shape {matrix.shape}")
    with intercepting(None):  # Weights are constants of a graph, and never part of one.
        data = np.asarray(quantize_rows(matrix, format))
    return Weights(format, matrix.shape, partial(frozen, data))  # A function, so as not to copy.


def dequantize(weights: Weights) -> NDArray[np.float32]:
    """The values that the weights stand for, as a float32 matrix."""
    if not isinstance(weights, Weights):
        raise DTypeError(f"dequantize needs Weights, not {type(weights).__name__}")
    return weights.decode(slice(None))
