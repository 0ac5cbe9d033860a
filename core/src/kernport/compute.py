"""The Compute interface. Each method's body is the NumPy fallback for its operation."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from kernport import primitives
from kernport.arguments import check_range
from kernport.devices import Array
from kernport.dtypes import DType, is_float, precision, widened
from kernport.errors import InvalidArgument
from kernport.expressions import Expression
from kernport.weights import Weights, encode
from kernport.windows import Window

#: The default of `out`. Dispatch allocates the result, so a method always receives an array.
NEW: Any = None

_CHAIN = 512  # The most terms that float32 adds up to five digits, whatever they are.
_LEAST_PLAIN_NORM = 1e-140  # Beside its square, those that underflow in float64 count for nothing.
_QUERIES_AT_ONCE = 128  # Keeps the memory of attention linear in the number of keys.

# Overflow and NaN show in the result, as they do on every other backend.
quietly = np.errstate(all="ignore")


def working(array: Array, out: Array) -> Array:
    """The array in the precision in which `out` is computed."""
    return array.astype(widened(out.dtype), copy=False)


def store(result: Array, out: Array) -> Array:
    np.copyto(out, result, casting="unsafe")
    return out


def precise(dtype: DType) -> DType:
    """The dtype for a long sum. Along any axis but the last, NumPy adds one by one."""
    return np.result_type(widened(dtype), np.float64) if is_float(dtype) else dtype


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` for matrices, without the digits that float32 loses over a long inner axis."""
    if np.result_type(a, b) != np.float32 or a.shape[-1] <= _CHAIN:
        return a @ b
    total = np.float64(0)
    for start in range(0, a.shape[-1], _CHAIN):
        total += a[..., start : start + _CHAIN] @ b[..., start : start + _CHAIN, :]
    return total.astype(np.float32)


def inner(x: Array, y: Array) -> Array:
    """`matmul` for vectors, whose chains are too small for a call each."""
    if np.result_type(x, y) != np.float32:
        return np.asarray(x @ y)
    whole = len(x) - len(x) % _CHAIN
    chains = np.vecdot(x[:whole].reshape(-1, _CHAIN), y[:whole].reshape(-1, _CHAIN))
    return np.asarray(chains.sum(dtype=np.float64) + x[whole:] @ y[whole:], np.float32)


def euclidean_norm(x: Array, axis: int) -> Array:
    """The root of the sum of squares, even where those overflow or underflow. The axis stays."""
    x = x.astype(precise(x.dtype), copy=False)
    lines = np.moveaxis(x, axis, -1)
    norm = np.sqrt(np.einsum("...i,...i", lines, lines))
    if ((norm > _LEAST_PLAIN_NORM) & (norm < np.inf)).all():
        return np.expand_dims(norm, axis)
    peak = abs(x).max(axis, keepdims=True, initial=0)
    unit = np.where((peak > 0) & (peak < np.inf), peak, 1)
    return unit * np.sqrt(np.square(x / unit).sum(axis, keepdims=True))


def compute(expression: Expression, *inputs: Array) -> Array:
    return expression.evaluate(inputs, primitives.weak, primitives.apply)


def finish(
    product: Array,
    bias: Array | None,
    activation: Expression | None,
    residual: Array | None,
    out: Array,
) -> Array:
    """Store `activation(product + bias) + residual`."""
    result = product if bias is None else product + working(bias, out)
    result = result if activation is None else compute(activation, result)
    return store(result if residual is None else result + working(residual, out), out)


class Compute:
    """Everything but matrix products. The functions of the same names in `kernport` are the API.

    Those functions check the arguments, so a method can rely on these things:

    - Shapes agree, the result has at least one element, `axis` counts from 0 and `scale` is set.
    - Arrays are on the backend's device, aligned and in native byte order, with any strides.
    - `out` is C-contiguous, except in `copy` and `scatter_rows`.
    - `out` overlaps no input, except that it may be the very same as an operand of `elementwise`,
      `axpy` or `scal`, or as the array that a product is added to.

    A method writes to `out` alone and returns it. Indices and lengths are data, which a replay
    changes, so a method raises `OutOfRange` for them rather than trust them.
    """

    @quietly
    def copy(self, x: Array, out: Array = NEW) -> Array:
        return store(x, out)

    @quietly
    def elementwise(self, expression: Expression, *operands: Array, out: Array = NEW) -> Array:
        number = precision(out.dtype, *(x.dtype for x in operands))
        inputs = [
            x if number is None or x.dtype == bool else x.astype(number, copy=False)
            for x in operands
        ]
        try:
            return store(compute(expression, *inputs), out)
        except ValueError as error:  # An integer to a negative power.
            raise InvalidArgument(str(error)) from error

    @quietly
    def reduce(self, kind: str, x: Array, axis: int, out: Array = NEW) -> Array:
        """`kind` is "sum", "mean", "max" or "min". `out` keeps the axis, with size 1."""
        if kind in ("max", "min"):
            return store(getattr(working(x, out), kind)(axis, keepdims=True), out)
        total = working(x, out).sum(axis, precise(out.dtype), keepdims=True)
        return store(total if kind == "sum" else total / x.shape[axis], out)

    def argmax(self, x: Array, axis: int, out: Array = NEW) -> Array:
        return store(working(x, x).argmax(axis, keepdims=True), out)

    def top_k(self, x: Array, k: int, axis: int, out: Array = NEW) -> Array:
        """Only the indices."""
        rising = np.argsort(np.flip(working(x, x), axis), axis, kind="stable")
        return store(x.shape[axis] - 1 - np.flip(rising, axis).take(range(k), axis), out)

    @quietly
    def softmax(self, x: Array, axis: int = -1, out: Array = NEW) -> Array:
        x = working(x, out)
        powers = np.exp(x - x.max(axis, keepdims=True))
        return store(powers / _total(powers, axis), out)

    @quietly
    def log_softmax(self, x: Array, axis: int = -1, out: Array = NEW) -> Array:
        x = working(x, out)
        shifted = x - x.max(axis, keepdims=True)
        # Leaving one peak's power out of the sum keeps the digits of a likely class.
        is_peak = shifted == 0
        rest = _total(np.where(is_peak, 0, np.exp(shifted)), axis)
        return store(
            shifted - np.log1p(rest + (is_peak.sum(axis, keepdims=True) - 1).astype(x.dtype)), out
        )

    @quietly
    def rms_norm(
        self,
        x: Array,
        weight: Array | None = None,
        eps: float = 1e-5,
        axis: int = -1,
        out: Array = NEW,
    ) -> Array:
        return _standardize(working(x, out), weight, None, eps, axis, out)

    @quietly
    def layer_norm(
        self,
        x: Array,
        weight: Array | None = None,
        bias: Array | None = None,
        eps: float = 1e-5,
        axis: int = -1,
        out: Array = NEW,
    ) -> Array:
        x = working(x, out)
        centred = x - x.mean(axis, precise(x.dtype), keepdims=True)
        return _standardize(centred, weight, bias, eps, axis, out)

    @quietly
    def l2_norm(self, x: Array, eps: float = 1e-12, axis: int = -1, out: Array = NEW) -> Array:
        x = working(x, out)
        return store(x / np.maximum(euclidean_norm(x, axis), eps), out)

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
        window: int | None = None,
        soft_cap: float | None = None,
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
                scores = matmul(_by_group(working(q[rows], out) * scale, groups), keys.mT)
                if soft_cap is not None:
                    scores = soft_cap * np.tanh(scores / soft_cap)
                visible = np.ones(scores.shape[-2:], bool)
                if causal or window:
                    places = length - tokens + start + np.arange(scores.shape[-2])
                    behind = places[:, None] - np.arange(length)
                    visible = ((behind >= 0) | (not causal)) & (abs(behind) < (window or np.inf))
                if mask is not None:
                    part = _by_group(mask[rows][..., :length], groups)
                    visible = visible & (part if part.dtype == bool else part != -np.inf)
                    scores = scores if part.dtype == bool else scores + part
                weights = _masked_softmax(np.where(visible, scores, -np.inf))
                store(_weighted(weights, visible, values), _by_group(out[rows], groups))
        return out

    @quietly
    def gather_rows(self, table: Array | Weights, indices: Array, out: Array = NEW) -> Array:
        check_range("indices", indices, range(-table.shape[0], table.shape[0]))
        return store(table.decode(indices) if isinstance(table, Weights) else table[indices], out)

    @quietly
    def scatter_rows(self, rows: Array, indices: Array, out: Array = NEW) -> Array:
        check_range("indices", indices, range(-out.shape[-2], out.shape[-2]))
        matrices = [each[..., None] for each in np.indices(out.shape[:-2], sparse=True)]
        out[*matrices, indices] = rows.astype(out.dtype, copy=False)
        return out

    def gather_along(self, x: Array, indices: Array, axis: int = -1, out: Array = NEW) -> Array:
        check_range("indices", indices, range(-x.shape[axis], x.shape[axis]))
        return store(np.take_along_axis(x, indices, axis), out)

    def concat(self, axis: int, *arrays: Array, out: Array = NEW) -> Array:
        return np.concatenate(arrays, axis, out=out, casting="unsafe")

    @quietly
    def quantize_rows(self, x: Array, format: str, out: Array = NEW) -> Array:
        return store(encode(x, format), out)

    @quietly
    def conv2d(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        window: Window,
        groups: int,
        activation: Expression | None,
        out: Array = NEW,
    ) -> Array:
        total = _correlate(working(x, out), working(weight, out), window, groups)
        return finish(total, None if bias is None else bias[:, None, None], activation, None, out)

    @quietly
    def conv2d_nhwc(
        self,
        x: Array,
        filters: Weights,
        bias: Array | None,
        residual: Array | None,
        window: Window,
        groups: int,
        activation: Expression | None,
        out: Array = NEW,
    ) -> Array:
        weight = filters.decode(slice(None)).reshape(filters.shape[0], *window.size, -1)
        images, weight = (np.moveaxis(working(each, out), 3, 1) for each in (x, weight))
        total = np.moveaxis(_correlate(images, weight, window, groups), 1, 3)
        total = total if residual is None else total + working(residual, out)
        return finish(total, bias, activation, None, out)

    @quietly
    def pool2d(self, kind: str, x: Array, window: Window, out: Array = NEW) -> Array:
        """`kind` is "max", "mean", or "mean_inside", which leaves padding out of the count."""

        def combined(combine: Any, images: Array, padding: Any) -> Array:
            return reduce(combine, (pixels for _, pixels in _taps(images, window, padding)))

        x = working(x, out)
        if kind == "max":
            return store(combined(np.maximum, x, -np.inf if is_float(x.dtype) else x.min()), out)
        x = x.astype(_for_sum_of(math.prod(window.size), x.dtype), copy=False)
        inside = combined(np.add, np.ones(x.shape[2:], x.dtype), int(kind == "mean"))
        return store(combined(np.add, x, 0) / inside, out)

    def pool2d_nhwc(self, kind: str, x: Array, window: Window, out: Array = NEW) -> Array:
        Compute.pool2d(self, kind, np.moveaxis(x, 3, 1), window, np.moveaxis(out, 3, 1))
        return out


def _total(x: Array, axis: int) -> Array:
    return x.sum(axis, precise(x.dtype), keepdims=True).astype(x.dtype)


def _for_sum_of(terms: int, dtype: DType) -> DType:
    return precise(dtype) if terms > _CHAIN else dtype


def _correlate(x: Array, weight: Array, window: Window, groups: int) -> Array:
    filters, positions = _by_group(weight, groups), window.positions(x.shape)
    dtype = _for_sum_of(math.prod(window.size), filters.dtype)
    total = np.zeros((len(x), *filters.shape[:2], math.prod(positions)), dtype)
    for tap, pixels in _taps(x, window, 0):
        total += matmul(filters[..., *tap], pixels.reshape(len(x), groups, -1, total.shape[-1]))
    return total.reshape(len(x), len(weight), *positions)


def _standardize(
    x: Array, weight: Array | None, bias: Array | None, eps: float, axis: int, out: Array
) -> Array:
    x = x.swapaxes(axis, -1)
    normed = x / np.hypot(euclidean_norm(x, -1) / math.sqrt(x.shape[-1]), math.sqrt(eps))
    normed = normed if weight is None else normed * working(weight, out)
    finish(normed, bias, None, None, out.swapaxes(axis, -1))
    return out


def _taps(images: Array, window: Window, padding: Any) -> Iterator[tuple[tuple[int, ...], Array]]:
    """For each place in the window, the pixel that it meets at every position."""
    padded = np.pad(
        images, [(0, 0)] * (images.ndim - 2) + [*window.padding], constant_values=padding
    )
    (down, across), (height, width) = window.stride, window.positions(images.shape)
    for tap in np.ndindex(window.size):
        top, left = np.multiply(tap, window.dilation)
        yield tap, padded[..., top::down, left::across][..., :height, :width]


def _by_group(x: Array, groups: int) -> Array:
    """View (heads, ...) as (groups, heads of a group, ...)."""
    return x.reshape(groups, len(x) // groups, *x.shape[1:])


def _masked_softmax(scores: Array) -> Array:
    """Softmax along the last axis, with zeros for a row that is masked throughout."""
    peak = scores.max(-1, keepdims=True, initial=np.finfo(scores.dtype).min)
    powers = np.exp(scores - peak)
    return powers / np.maximum(_total(powers, -1), 1)


def _weighted(weights: Array, visible: Array, values: Array) -> Array:
    """`weights @ values` over what is visible: a weight of zero would not hide NaN or infinity."""
    if (finite := np.isfinite(values)).all():
        return matmul(weights, values)
    total, seen = matmul(weights, np.where(finite, values, 0)), visible.astype(np.float32)
    for infinity in np.inf, -np.inf:  # NaN counts as both, whose sum it is.
        total += np.where(seen @ (~finite & (values != -infinity)) > 0, infinity, 0)
    return total
