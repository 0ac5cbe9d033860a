"""What each operation means, in the plainest float64. It shares no code with the fallbacks."""

from typing import Any

import numpy as np

from kernport.devices import Array

add, subtract, multiply, divide = np.add, np.subtract, np.multiply, np.divide
negative, exp = np.negative, np.exp
gemm = gemv = dot = np.matmul


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def swiglu(gate: Array, up: Array) -> Array:
    return silu(gate) * up


def copy(x: Array) -> Array:
    return x


def cast(x: Array, dtype: Any) -> Array:
    return x


def linear(x: Array, w: Array) -> Array:
    return x @ w.T


def softmax(x: Array, axis: int = -1) -> Array:
    return np.exp(x - np.logaddexp.reduce(x, axis, keepdims=True))


def rms_norm(x: Array, weight: Array = 1, eps: float = 1e-5) -> Array:
    return x * weight / np.sqrt(np.square(x).mean(-1, keepdims=True) + eps)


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
) -> Array:
    batch, heads, tokens, width = q.shape
    mask = np.broadcast_to(mask, (batch, heads, tokens, k.shape[2]))
    bias = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    result = np.zeros((batch, heads, tokens, v.shape[3]))
    for b, h, t in np.ndindex(batch, heads, tokens):
        length = k.shape[2] if lengths is None else lengths[b]
        seen = max(0, length - tokens + t + 1) if causal else length
        shared = b, h * k.shape[1] // heads, slice(seen)
        scores = k[shared] @ q[b, h, t] * (scale or width**-0.5) + bias[b, h, t, :seen]
        if not np.isneginf(scores).all():
            result[b, h, t] = softmax(scores) @ v[shared]
    return result


def gather_rows(table: Array, indices: Array) -> Array:
    return np.take(table, indices, axis=0)


def scatter_rows(rows: Array, indices: Array, out: Array) -> Array:
    for row, index in enumerate(indices):
        out[..., index, :] = rows[..., row, :]
    return out
