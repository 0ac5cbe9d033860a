"""The short-time Fourier transform of a real signal, as a convolution."""

from functools import lru_cache

import numpy as np

import kernport as kp
from kernport import Array
from kernport.dtypes import DType
from kernport_onnx.lowering.arrays import constant, scalar
from kernport_onnx.lowering.registry import decline_if, lowers

#: The filters grow with the square of a frame's length.
_LONGEST_FRAME = 4096


@lowers("STFT", static="step length")
def spectra(
    x: Array, step: int, window: Array | None = None, length: int = 0, *, onesided: int = 1
) -> Array:
    """Exporters leave out the signal's last axis, and onnxruntime lets them."""
    length = int((scalar(length) or x.shape[1]) if window is None else window.shape[0])
    decline_if(x.shape[2:] not in ((), (1,)) or length > _LONGEST_FRAME)
    bins = length // 2 + 1 if onesided else length
    filters = _waves(bins, length, x.dtype)
    filters = filters if window is None else kp.multiply(filters, window)
    y = kp.conv2d(x.reshape(x.shape[0], 1, 1, x.shape[1]), filters, stride=(1, int(scalar(step))))
    return y.reshape(x.shape[0], bins, 2, y.shape[3]).transpose(0, 3, 1, 2)


@lru_cache(4)
def _waves(bins: int, length: int, dtype: DType) -> Array:
    """A real and an imaginary filter for each bin. Zeros are exact, since phases hang on them."""
    waves = np.fft.fft(np.eye(length))[:bins]
    return constant(
        np.stack([waves.real, waves.imag], 1).reshape(-1, 1, 1, length).round(14), dtype
    )
