"""What each operation means, in the plainest float64. It shares no code with the fallbacks."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kernport.devices import Array

add, subtract, multiply, divide, pow = np.add, np.subtract, np.multiply, np.divide, np.power
minimum, maximum, clamp, where = np.minimum, np.maximum, np.clip, np.where
less, less_equal, greater, greater_equal = np.less, np.less_equal, np.greater, np.greater_equal
equal, not_equal, neg, abs, reciprocal = np.equal, np.not_equal, np.negative, np.abs, np.reciprocal
sqrt, exp, log, sin, cos, tanh = np.sqrt, np.exp, np.log, np.sin, np.cos, np.tanh
sum, mean, max, min, argmax = np.sum, np.mean, np.max, np.min, np.argmax
rint, floor = np.rint, np.floor
dot, nrm2, transpose = np.dot, np.linalg.norm, np.transpose
gather_along, erf = np.take_along_axis, np.vectorize(math.erf)


def rsqrt(x: Array) -> Array:
    return x**-0.5


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def softplus(x: Array) -> Array:
    return np.logaddexp(0, x)


def relu(x: Array) -> Array:
    return np.maximum(x, 0)


def leaky_relu(x: Array, slope: float = 0.01) -> Array:
    return np.where(x < 0, slope * x, x)


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def gelu(x: Array, approximate: str = "none") -> Array:
    inner = np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)
    return x / 2 * (1 + (np.tanh(inner) if approximate == "tanh" else erf(x / np.sqrt(2))))


gelu_tanh = partial(gelu, approximate="tanh")


def swiglu(gate: Array, up: Array) -> Array:
    return silu(gate) * up


def geglu(gate: Array, up: Array, approximate: str = "none") -> Array:
    return gelu(gate, approximate) * up


def _activated(x: Array, activation: str | None) -> Array:
    return globals()[activation](x) if activation else x


def copy(x: Array) -> Array:
    return x


def cast(x: Array, dtype: Any) -> Array:
    return x


def concat(*arrays: Array, axis: int) -> Array:
    return np.concatenate(arrays, axis)


def axpy(alpha: float, x: Array, y: Array) -> Array:
    return alpha * x + y


def scal(alpha: float, x: Array) -> Array:
    return alpha * x


def asum(x: Array) -> Array:
    return np.abs(x).sum()


def iamax(x: Array) -> Array:
    return np.abs(x).argmax()


def gemm(a: Array, b: Array, c: Array = 0, alpha: float = 1, beta: float = 1) -> Array:
    return alpha * (a.astype(float) @ b) + (beta * np.asarray(c, float) if beta else 0)


def gemv(a: Array, x: Array, y: Array = 0, alpha: float = 1, beta: float = 1) -> Array:
    return gemm(a, x, y, alpha, beta)


def ger(x: Array, y: Array, a: Array = 0, alpha: float = 1) -> Array:
    return alpha * np.outer(x, y) + a


def linear(
    x: Array, w: Array, bias: Array = 0, activation: Any = None, residual: Array = 0
) -> Array:
    return _activated(x @ w.T + bias, activation) + residual


def shared_linear(x: Array, *weights: Array) -> Array:
    return x @ np.concatenate(weights).T


def expert_linear(x: Array, choices: Array, *experts: Array) -> Array:
    return np.einsum("...k,...nk->...n", x, np.stack(experts)[choices])


def top_k(x: Array, k: int, axis: int = -1) -> Array:
    """Only the indices, which the values are gathered by."""

    def best(values: Array) -> list[int]:
        line = values.tolist()
        return sorted(
            range(len(line)),
            key=lambda i: (line[i] == line[i], -line[i] if line[i] == line[i] else 0),
        )[:k]

    return np.apply_along_axis(best, axis, x)


def log_softmax(x: Array, axis: int = -1) -> Array:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def softmax(x: Array, axis: int = -1) -> Array:
    return np.exp(log_softmax(x, axis))


def rms_norm(x: Array, weight: Array = 1, eps: float = 1e-5, axis: int = -1) -> Array:
    x = x.swapaxes(axis, -1)
    return (x * weight / np.sqrt(np.square(x).mean(-1, keepdims=True) + eps)).swapaxes(axis, -1)


def layer_norm(
    x: Array, weight: Array = 1, bias: Array = 0, eps: float = 1e-5, axis: int = -1
) -> Array:
    x = x.swapaxes(axis, -1)
    return (rms_norm(x - x.mean(-1, keepdims=True), weight, eps) + bias).swapaxes(axis, -1)


def l2_norm(x: Array, eps: float = 1e-12, axis: int = -1) -> Array:
    return x / np.maximum(np.linalg.norm(x, axis=axis, keepdims=True), eps)


def _windows(x: Array, size: Any, stride: Any, padding: Any, dilation: Any, fill: float) -> Array:
    """(batch, channels, *positions, *taps), for sequences and images alike."""
    axes = range(2, x.ndim)
    size, stride, dilation = (np.broadcast_to(each, len(axes)) for each in (size, stride, dilation))
    ends = np.broadcast_to(
        np.reshape(padding, (len(axes) if np.ndim(padding) else 1, -1)), (len(axes), 2)
    )
    padded = np.pad(x, [(0, 0), (0, 0), *ends], constant_values=fill)
    windows = sliding_window_view(padded, tuple((size - 1) * dilation + 1), tuple(axes))
    return windows[:, :, *(slice(None, None, step) for step in (*stride, *dilation))]


def conv2d(
    x: Array,
    weight: Array,
    bias: Array = 0,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    activation: Any = None,
) -> Array:
    windows = _windows(x, weight.shape[2:], stride, padding, dilation, 0)
    inner = [1, *range(x.ndim, windows.ndim)], range(1, weight.ndim)
    pairs = zip(np.split(windows, groups, 1), np.split(weight, groups), strict=True)
    products = np.concatenate([np.tensordot(*pair, inner) for pair in pairs], -1)
    return np.moveaxis(_activated(products + bias, activation), -1, 1)


def max_pool2d(
    x: Array, size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1
) -> Array:
    windows = _windows(x, size, stride or size, padding, dilation, -np.inf)
    return windows.max(tuple(range(x.ndim, windows.ndim)))


def avg_pool2d(
    x: Array,
    size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    count_padding: bool = True,
) -> Array:
    windows = _windows(x, size, stride or size, padding, dilation, 0 if count_padding else np.nan)
    return np.nanmean(windows, tuple(range(x.ndim, windows.ndim)))


def conv2d_nhwc(
    x: Array,
    filters: Array,
    size: Any,
    bias: Array = 0,
    residual: Array = 0,
    activation: Any = None,
    **window: Any,
) -> Array:
    weight = filters.reshape(len(filters), *np.broadcast_to(size, 2), -1)
    planes = conv2d(np.moveaxis(x, 3, 1), np.moveaxis(weight, 3, 1), bias, **window)
    return _activated(np.moveaxis(planes, 1, 3) + residual, activation)


def pool2d_nhwc(x: Array, kind: str, size: Any, **window: Any) -> Array:
    pool = max_pool2d if kind == "max" else partial(avg_pool2d, count_padding=kind == "mean")
    return np.moveaxis(pool(np.moveaxis(x, 3, 1), size, **window), 1, 3)


conv1d, max_pool1d, avg_pool1d = conv2d, max_pool2d, avg_pool2d


def quantize_rows(x: Array, format: str) -> Array:
    import gguf

    return gguf.quantize(x.astype(np.float32), gguf.GGMLQuantizationType[format.upper()])


def rope(x: Array, cos: Array, sin: Array, interleaved: bool = False) -> Array:
    result, pairs = x.copy(), cos.shape[-1]
    for pair in range(pairs):
        i, j = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + pairs)
        turned = (x[..., i] + 1j * x[..., j]) * (cos[..., pair] + 1j * sin[..., pair])
        result[..., i], result[..., j] = turned.real, turned.imag
    return result


def attention(
    q: Array,
    k: Array,
    v: Array,
    causal: bool = False,
    mask: Array = 0.0,
    scale: float | None = None,
    lengths: Array | None = None,
    window: float = np.inf,
    soft_cap: float | None = None,
) -> Array:
    batch, heads, tokens, width = q.shape
    mask = np.broadcast_to(mask, (batch, heads, tokens, k.shape[2]))
    bias = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    result = np.zeros((batch, heads, tokens, v.shape[3]))
    for b, h in np.ndindex(batch, heads):
        length = k.shape[2] if lengths is None else lengths[b]
        keys, values = (x[b, h * k.shape[1] // heads, :length] for x in (k, v))
        ahead = np.arange(length) - np.arange(length - tokens, length)[:, None]
        scores = q[b, h] @ keys.T * (scale or width**-0.5)
        scores = (soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores) + bias[
            b, h, :, :length
        ]
        hidden = (ahead <= -window) | (ahead >= (1 if causal else window))
        hidden |= np.isneginf(bias[b, h, :, :length])
        scores[hidden], values = -np.inf, np.where(hidden.T.all(1, keepdims=True), 0, values)
        sees = ~np.isneginf(scores).all(1)
        result[b, h, sees] = softmax(scores[sees]) @ values if length else 0
    return result


def gather_rows(table: Array, indices: Array) -> Array:
    return np.take(table, indices, axis=0)


def scatter_rows(rows: Array, indices: Array, out: Array) -> Array:
    for place, index in np.ndenumerate(np.broadcast_to(indices, rows.shape[:-1])):
        out[*place[:-1], index] = rows[place]
    return out
