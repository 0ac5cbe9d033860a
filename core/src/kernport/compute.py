"""The Compute interface. Each method's body is the NumPy fallback for its operation."""

from typing import Any

import numpy as np

from kernport.arguments import check_range
from kernport.devices import Array
from kernport.dtypes import is_float, widened
from kernport.expressions import Expression
from kernport.weights import Weights

#: The default of `out`. Dispatch allocates the result, so a method always receives an array.
NEW: Any = None

_QUERIES_AT_ONCE = 128  # Keeps the memory of attention linear in the number of keys.

# Overflow and NaN show in the result, as they do on every other backend.
quietly = np.errstate(all="ignore")


def working(array: Array, out: Array) -> Array:
    """The array in the precision in which `out` is computed."""
    return array.astype(widened(out.dtype), copy=False)


def store(result: Array, out: Array) -> Array:
    np.copyto(out, result, casting="unsafe")
    return out


class Compute:
    """Everything but matrix products. The functions of the same names in `kernport` are the API.

    Those functions check the arguments, so a method can rely on these things:

    - Shapes agree, the result has at least one element, `axis` counts from 0 and `scale` is set.
    - Arrays are on the backend's device, aligned and in native byte order, with any strides.
    - `out` overlaps no input. It is C-contiguous, except in `copy` and `scatter_rows`.

    A method writes to `out` alone and returns it. Indices and lengths are data, which a replay
    changes, so a method raises `OutOfRange` for them rather than trust them.
    """

    @quietly
    def copy(self, x: Array, out: Array = NEW) -> Array:
        return store(x, out)

    @quietly
    def elementwise(self, expression: Expression, *operands: Array, out: Array = NEW) -> Array:
        inputs = [working(x, out) if is_float(out.dtype) else x for x in operands]
        result = expression.evaluate(inputs, float, lambda name, *xs: getattr(np, name)(*xs))
        return store(result, out)

    @quietly
    def softmax(self, x: Array, axis: int = -1, out: Array = NEW) -> Array:
        x = working(x, out)
        powers = np.exp(x - x.max(axis, keepdims=True))
        return store(powers / powers.sum(axis, keepdims=True), out)

    @quietly
    def rms_norm(
        self, x: Array, weight: Array | None = None, eps: float = 1e-5, out: Array = NEW
    ) -> Array:
        x = working(x, out)
        normed = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)
        return store(normed if weight is None else normed * working(weight, out), out)

    @quietly
    def rope(
        self, x: Array, cos: Array, sin: Array, interleaved: bool = False, out: Array = NEW
    ) -> Array:
        x, cos, sin = working(x, out), working(cos, out), working(sin, out)
        pairs = cos.shape[-1]
        step, partner = (2, 1) if interleaved else (1, pairs)
        first, second = (np.s_[..., at : at + pairs * step : step] for at in (0, partner))
        store(x[first] * cos - x[second] * sin, out[first])
        store(x[second] * cos + x[first] * sin, out[second])
        store(x[..., 2 * pairs :], out[..., 2 * pairs :])
        return out

    @quietly
    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        causal: bool = False,
        mask: Array | None = None,
        scale: float | None = None,
        lengths: Array | None = None,
        out: Array = NEW,
    ) -> Array:
        batch, heads, tokens, _ = q.shape
        groups, capacity = k.shape[1:3]
        if lengths is not None:
            check_range("lengths", lengths, range(capacity + 1))
        if mask is not None:
            mask = np.broadcast_to(mask, (batch, heads, tokens, capacity))
        for b in range(batch):
            length = capacity if lengths is None else int(lengths[b])
            keys, values = (working(x[b, :, None, :length], out) for x in (k, v))
            for start in range(0, tokens, _QUERIES_AT_ONCE):
                rows = np.s_[b, :, start : start + _QUERIES_AT_ONCE]
                scores = _by_group(working(q[rows], out) * scale, groups) @ keys.mT
                if mask is not None:
                    part = _by_group(mask[rows][..., :length], groups)
                    is_boolean = part.dtype == bool
                    scores = np.where(part, scores, -np.inf) if is_boolean else scores + part
                if causal:
                    visible = np.tri(scores.shape[-2], length, length - tokens + start, bool)
                    scores = np.where(visible, scores, -np.inf)
                store(_masked_softmax(scores) @ values, _by_group(out[rows], groups))
        return out

    @quietly
    def gather_rows(self, table: Array | Weights, indices: Array, out: Array = NEW) -> Array:
        check_range("indices", indices, range(-table.shape[0], table.shape[0]))
        return store(table.decode(indices) if isinstance(table, Weights) else table[indices], out)

    @quietly
    def scatter_rows(self, rows: Array, indices: Array, out: Array = NEW) -> Array:
        check_range("indices", indices, range(-out.shape[-2], out.shape[-2]))
        out[..., indices, :] = rows.astype(out.dtype, copy=False)
        return out


def _by_group(x: Array, groups: int) -> Array:
    """View (heads, ...) as (groups, heads of a group, ...)."""
    return x.reshape(groups, len(x) // groups, *x.shape[1:])


def _masked_softmax(scores: Array) -> Array:
    """Softmax along the last axis, with zeros for a row that is masked throughout."""
    peak = scores.max(-1, keepdims=True, initial=np.finfo(scores.dtype).min)
    powers = np.exp(scores - peak)
    return powers / np.maximum(powers.sum(-1, keepdims=True), 1)
