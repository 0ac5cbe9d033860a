"""Kernels that rescale rows. A program reads its rows again from the cache for each pass."""

from typing import Any

import triton.language as tl

from kernport import Array
from kernport_gpu.kernels.common import (
    INFINITY,
    Const,
    Rows,
    Tensor,
    Tuple,
    along,
    as_rows,
    fetch,
    half_scale,
    jit,
    own_rows,
    pieces,
    put,
    tile,
)
from kernport_gpu.launching import Queue, Strided


@jit
def _statistics(
    kind: Const, eps: Tensor, x: Strided, rows: Rows, row: Tensor, span: Const
) -> Tuple:
    """Each row's mean and factor, in the type of `eps`."""
    lane, count = tl.arange(0, span)[None, :], rows.width.to(eps.dtype)
    mean = tl.zeros(row.shape, eps.dtype)
    if kind == "layer":
        total = tl.zeros((row.shape[0], span), eps.dtype)
        for first in range(0, rows.width, span):
            total += fetch(along(x, rows.sizes, row, first + lane), first + lane < rows.width)
        mean = tl.sum(total, 1, keep_dims=True) / count

    squares = tl.zeros((row.shape[0], span), eps.dtype)
    for first in range(0, rows.width, span):
        inside = first + lane < rows.width
        centred = fetch(along(x, rows.sizes, row, first + lane), inside) - mean
        squares += tl.where(inside, centred * centred, 0.0)
    energy = tl.sum(squares, 1, keep_dims=True)
    if kind == "l2":
        factor = 1 / tl.maximum(tl.sqrt(energy), eps, tl.PropagateNan.ALL)
    else:
        factor = 1 / tl.sqrt(energy / count + eps)
    return mean, factor


@jit
def _rescale(
    statistics: Tuple,
    weight: Strided,
    bias: Strided,
    x: Strided,
    out: Strided,
    rows: Rows,
    row: Tensor,
    span: Const,
) -> None:
    mean, factor = statistics
    for first in range(0, rows.width, span):
        column = first + tl.arange(0, span)[None, :]
        inside = column < rows.width
        values = ((fetch(along(x, rows.sizes, row, column), inside) - mean) * factor).to(tl.float32)
        if weight is not None:
            values *= fetch(weight.start + column * weight.strides[0], inside)
        if bias is not None:
            values += fetch(bias.start + column * bias.strides[0], inside)
        put(along(out, rows.sizes, row, column), values, inside)


@jit
def normalize_kernel(
    kind: Const,
    weight: Strided,
    bias: Strided,
    eps: Tensor,
    x: Strided,
    out: Strided,
    rows: Rows,
    height: Const,
    span: Const,
) -> None:
    """In float64 if squares overflow or underflow, or the mean's rounding shows in the spread."""
    row = own_rows(rows, height)
    mean, factor = _statistics(kind, eps, x, rows, row, span)
    sound = (factor > 0) & (factor < 2.0**50) & (tl.abs(mean) * factor < 8)
    if tl.min(sound.to(tl.int32)) == 1:
        _rescale((mean, factor), weight, bias, x, out, rows, row, span)
    else:
        narrow: Const = min(span, 256)  # So that this rare path takes no more registers.
        precise = _statistics(kind, eps.to(tl.float64), x, rows, row, narrow)
        _rescale(precise, weight, bias, x, out, rows, row, narrow)


@jit
def softmax_kernel(
    logarithm: Const, x: Strided, out: Strided, rows: Rows, height: Const, span: Const
) -> None:
    row, lane = own_rows(rows, height), tl.arange(0, span)[None, :]
    peaks = tl.full((height, span), -INFINITY, tl.float32)
    for first in range(0, rows.width, span):
        inside = first + lane < rows.width
        peaks = tl.maximum(peaks, fetch(along(x, rows.sizes, row, first + lane), inside, -INFINITY))
    peak = tl.max(peaks, 1, keep_dims=True)

    powers = tl.zeros((height, span), tl.float32)
    for first in range(0, rows.width, span):
        inside = first + lane < rows.width
        powers += tl.exp(fetch(along(x, rows.sizes, row, first + lane), inside, -INFINITY) - peak)
    total = tl.sum(powers, 1, keep_dims=True)

    for first in range(0, rows.width, span):
        inside = first + lane < rows.width
        shifted = fetch(along(x, rows.sizes, row, first + lane), inside) - peak
        values = shifted - tl.log(total) if logarithm else tl.exp(shifted) * (1 / total)
        put(along(out, rows.sizes, row, first + lane), values, inside)


@jit
def narrow_kernel(
    factors: Strided, x: Strided, out: Strided, rows: Rows, height: Const, span: Const
) -> None:
    """x is `out` times a factor for each row, which keeps large values inside float16's range."""
    row, lane = own_rows(rows, height), tl.arange(0, span)[None, :]
    peaks = tl.zeros((height, span), tl.float32)
    for first in range(0, rows.width, span):
        inside = first + lane < rows.width
        peaks = tl.maximum(peaks, tl.abs(fetch(along(x, rows.sizes, row, first + lane), inside)))
    scale, inverse = half_scale(tl.max(peaks, 1, keep_dims=True))
    tl.store(factors.start + row, inverse)
    for first in range(0, rows.width, span):
        inside = first + lane < rows.width
        values = fetch(along(x, rows.sizes, row, first + lane), inside)
        put(along(out, rows.sizes, row, first + lane), values * scale, inside)


def normalize(
    queue: Queue, kind: str, x: Array, weight: Array, bias: Array, eps: float, axis: int, out: Array
) -> None:
    _by_rows(queue, normalize_kernel, (kind, weight, bias, float(eps)), x, axis, out)


def softmax(queue: Queue, x: Array, logarithm: bool, axis: int, out: Array) -> None:
    _by_rows(queue, softmax_kernel, (logarithm,), x, axis, out)


def narrowed(queue: Queue, x: Array, dtype: Any) -> tuple[Array, Array]:
    """x in a 16-bit type, and the factor that restores each of its rows."""
    out, factors = queue.scratch(x.shape, dtype), queue.scratch((x.size // x.shape[-1],), "f4")
    _by_rows(queue, narrow_kernel, (factors,), x, -1, out)
    return out, factors


def _by_rows(
    queue: Queue, kernel: Any, options: tuple[Any, ...], x: Array, axis: int, out: Array
) -> None:
    rows, (x, out) = as_rows(x.swapaxes(axis, -1), out.swapaxes(axis, -1))
    crosswise = abs(x.strides[-1]) > abs(x.strides[-2]) > 0
    height, span = tile(rows, 1024, 32 if crosswise else 8192)
    programs, warps = pieces(rows.total, height), max(4, span // 1024)
    queue.launch(kernel, programs, *options, x, out, rows, warps=warps, height=height, span=span)
