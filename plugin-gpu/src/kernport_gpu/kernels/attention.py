"""Attention in one pass over the keys, with a running softmax.

A tile's rows are the queries of all the heads that share some keys, so decoding fills the matrix
unit too, and reads each key once. Where that makes few tiles, the keys are split among programs.
"""

from typing import Any, NamedTuple

import numpy as np
import triton.language as tl

from kernport import Array
from kernport_gpu.kernels.common import (
    INFINITY,
    Const,
    Tensor,
    Tuple,
    fetch,
    half_scale,
    is_roomy,
    jit,
    pieces,
    power_of_two,
    put,
    report,
)
from kernport_gpu.kernels.formulas import tanh
from kernport_gpu.launching import Queue, Strided

KEYS_TO_A_SPLIT = 256
MOST_SPLITS = 32

_LOWEST = tl.constexpr(float(np.finfo(np.float32).min))


class Sizes(NamedTuple):
    groups: Any
    sharing: Any  # The heads of queries to each group.
    tokens: Any
    capacity: Any
    key_width: Any
    value_width: Any
    splits: Any


class Rules(NamedTuple):
    causal: Any
    mask: Any
    scale: Any
    lengths: Any
    window: Any
    soft_cap: Any


@jit
def _at(x: Strided, entry: Tensor, head: Tensor, token: Tensor, column: Tensor) -> Tensor:
    steps = x.strides
    return x.start + entry * steps[0] + head * steps[1] + token * steps[2] + column * steps[3]


@jit
def _exp(x: Tensor) -> Tensor:
    """One instruction and a product, where `tl.exp` takes more to keep denormal results."""
    return tl.exp2(x * 1.4426950408889634)


@jit
def _dot(a: Tensor, b: Tensor, total: Tensor, precise: Const) -> Tensor:
    if precise:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, "ieee")
    else:
        total = tl.dot(a.to(b.dtype), b, total)
    return total


@jit
def _keys_seen(
    rules: Rules, length: Tensor, place: Tensor, split: Tensor, splits: Tensor, span: Const
) -> Tuple:
    """This split's part of the keys that any of the queries at these places can see."""
    start, stop = 0, length
    if rules.causal:
        stop = tl.minimum(stop, tl.max(place) + 1)
    if rules.window is not None:
        start = tl.maximum(tl.min(place) - rules.window + 1, 0) // span * span
        stop = tl.minimum(stop, tl.max(place) + rules.window)
    share = tl.cdiv(tl.maximum(stop - start, 0), splits * span) * span
    return start + split * share, tl.minimum(start + split * share + share, stop)


@jit
def _add_visible(
    powers: Tensor, visible: Tensor, values: Tensor, total: Tensor, precise: Const
) -> Tensor:
    """Values that are not finite are counted, not weighted. NaN counts as both infinities."""
    wide, seen = values.to(tl.float32), tl.where(visible, 1.0, tl.zeros_like(powers))
    finite = tl.abs(wide) < INFINITY
    total = _dot(powers, tl.where(finite, wide, 0.0).to(values.dtype), total, precise)
    for sign in range(-1, 2, 2):
        infinite = tl.where(finite | (wide == -sign * INFINITY), 0.0, 1.0).to(values.dtype)
        total += tl.where(_dot(seen, infinite, None, precise) > 0, sign * INFINITY, 0.0)
    return total


@jit
def attention_kernel(
    q: Strided,
    k: Strided,
    v: Strided,
    out: Strided,
    weights: Strided,
    sizes: Sizes,
    rules: Rules,
    fault: Strided,
    precise: Const,
    repairs: Const,
    height: Const,
    span: Const,
    key_lanes: Const,
    value_lanes: Const,
) -> None:
    """With `weights`, `out` has a row for each split, and they get its peak and its sum.

    A hidden value's weight of zero does not hide NaN or an infinity. A launch that `repairs`
    computes anew the tiles in which the one before left NaN.
    """
    blocks = tl.cdiv(sizes.tokens * sizes.sharing, height)
    split, number = tl.program_id(0) % sizes.splits, tl.program_id(0) // sizes.splits
    block, number = blocks - 1 - number % blocks, number // blocks  # The longest go first.
    entry, group = number // sizes.groups, number % sizes.groups
    row = block * height + tl.arange(0, height)[:, None]
    exists = row < sizes.tokens * sizes.sharing
    token = tl.minimum(row // sizes.sharing, sizes.tokens - 1)
    head = group * sizes.sharing + row % sizes.sharing

    key_lane, value_lane = tl.arange(0, key_lanes), tl.arange(0, value_lanes)[None, :]
    slot, inside = token * sizes.splits + split, exists & (value_lane < sizes.value_width)
    if repairs:
        before = fetch(_at(out, entry, head, slot, value_lane), inside)
        if tl.max((before != before).to(tl.int32)) == 0:
            return

    length = sizes.capacity
    if rules.lengths is not None:
        given = tl.load(rules.lengths.start + entry * rules.lengths.strides[0]).to(tl.int64)
        bad = (given < 0) | (given > sizes.capacity)
        report(fault, given, bad)
        length = tl.where(bad, 0, given).to(tl.int32)
    place = length - sizes.tokens + token
    start, stop = _keys_seen(rules, length, place, split, sizes.splits, span)
    horizon = tl.minimum(stop, place + 1) if rules.causal else stop

    queries = fetch(
        _at(q, entry, head, token, key_lane[None, :]), key_lane[None, :] < sizes.key_width
    )
    scale, factor = half_scale(tl.max(tl.abs(queries), 1, keep_dims=True))
    queries, factor = queries * scale, factor * rules.scale
    if not precise:
        queries = queries.to(k.start.dtype.element_ty)

    peak = tl.full((height, 1), _LOWEST, tl.float32)
    weight = tl.zeros((height, 1), tl.float32)
    total = tl.zeros((height, value_lanes), tl.float32)
    for first in range(start, stop, span):
        key = first + tl.arange(0, span)
        present, visible = key[None, :] < stop, key[None, :] < horizon
        places = _at(k, entry, group, key[None, :], key_lane[:, None])
        keys = tl.load(places, present & (key_lane[:, None] < sizes.key_width), 0.0)
        scores = _dot(queries, keys, None, precise) * factor
        if rules.soft_cap is not None:
            scores = rules.soft_cap * tanh(scores / rules.soft_cap)
        if rules.mask is not None:
            mask = tl.load(_at(rules.mask, entry, head, token, key[None, :]), present, 0)
            if mask.dtype.is_floating():
                scores += mask.to(tl.float32)
                visible &= mask.to(tl.float32) != -INFINITY
            else:
                visible &= mask != 0
        if rules.window is not None:
            visible &= tl.abs(place - key[None, :]) < rules.window
        scores = tl.where(visible, scores, -INFINITY)

        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        powers, fade = _exp(scores - higher), _exp(peak - higher)
        peak, weight = higher, weight * fade + tl.sum(powers, 1, keep_dims=True)
        places = _at(v, entry, group, key[:, None], value_lane)
        needed = key[:, None] < stop
        if rules.window is not None:
            needed &= key[:, None] > tl.min(place) - rules.window
        values = tl.load(places, needed & (value_lane < sizes.value_width), 0.0)
        if repairs:
            total = _add_visible(powers, visible, values, total * fade, precise)
        else:
            total = _dot(powers, values, total * fade, precise)

    if weights is None:
        put(
            _at(out, entry, head, token, value_lane),
            total / tl.where(weight == 0, 1, weight),
            inside,
        )
    else:
        put(_at(out, entry, head, slot, value_lane), total, inside)
        put(_at(weights, entry, head, slot, 0), peak, exists)
        put(_at(weights, entry, head, slot, 1), weight, exists)


@jit
def merge_kernel(
    partial: Strided, weights: Strided, out: Strided, sizes: Sizes, most: Const, lanes: Const
) -> None:
    """One query's splits become one. All three arrays are dense."""
    split, lane = tl.arange(0, most)[:, None], tl.arange(0, lanes)[None, :]
    query = tl.program_id(0).to(tl.int64)
    slot, exists = query * sizes.splits + split, split < sizes.splits
    peaks = fetch(weights.start + 2 * slot, exists, _LOWEST)
    fade = tl.exp(peaks - tl.max(peaks))
    weight = tl.sum(fetch(weights.start + 2 * slot + 1, exists) * fade)
    inside = lane < sizes.value_width
    parts = fetch(partial.start + slot * sizes.value_width + lane, exists & inside)
    total = tl.sum(parts * fade, 0, keep_dims=True) / tl.where(weight == 0, 1, weight)
    put(out.start + query * sizes.value_width + lane, total, inside)


def attention(
    queue: Queue,
    q: Array,
    k: Array,
    v: Array,
    causal: bool,
    mask: Array,
    scale: float,
    lengths: Array,
    window: int | None,
    soft_cap: float | None,
    out: Array,
) -> None:
    (batch, heads, tokens, key_width), (_, groups, capacity, value_width) = q.shape, v.shape
    rules = Rules(
        causal,
        None if mask is None else mask.broadcast_to((batch, heads, tokens, capacity)),
        float(scale),
        lengths,
        window if window and window < capacity + tokens else None,
        soft_cap,
    )
    precise = not k.dtype == v.dtype != np.float32
    key_lanes, value_lanes = power_of_two(key_width, 16), power_of_two(value_width, 16)
    rows, lanes = tokens * heads // groups, max(key_lanes, value_lanes)
    height, span, warps, stages = _choose_tile(queue, rows, lanes, precise)

    programs = batch * groups * pieces(rows, height)
    reach = min(capacity, 2 * rules.window) if rules.window else capacity
    idle = queue.driver.processors * (8 // warps) // programs
    splits = max(1, min(idle, reach // KEYS_TO_A_SPLIT, MOST_SPLITS))
    sizes = Sizes(groups, heads // groups, tokens, capacity, key_width, value_width, splits)
    partial, weights = out, None
    if splits > 1:
        partial = queue.scratch((batch, heads, tokens * splits, value_width), np.float32)
        weights = queue.scratch((batch, heads, tokens * splits, 2), np.float32)
    # Registers are counted for a whole kernel, so repairs within the first would slow every call.
    reads_hidden = mask is not None or (tokens > 1 and (causal or rules.window))
    for repairs in (False, True) if reads_hidden else (False,):
        queue.launch(
            attention_kernel,
            programs * splits,
            *(q, k, v, partial, weights, sizes, rules, queue.device.fault, precise, repairs),
            warps=warps,
            stages=stages,
            height=height,
            span=span,
            key_lanes=key_lanes,
            value_lanes=value_lanes,
        )
    if splits > 1:
        arguments = partial, weights, out, sizes
        programs = batch * heads * tokens
        queue.launch(merge_kernel, programs, *arguments, most=MOST_SPLITS, lanes=value_lanes)


def _choose_tile(queue: Queue, rows: int, lanes: int, precise: bool) -> tuple[int, int, int, int]:
    """Queries, keys, warps and stages. The registers bound the first, shared memory the second."""
    if precise:
        return 16, 32 if lanes <= 64 else 16, 8, 2
    if not is_roomy(queue) or lanes > 128:
        return power_of_two(rows, 16, 64 if lanes <= 128 else 32), 64 if lanes <= 64 else 32, 4, 2
    height = power_of_two(rows, 16, 128)
    return height, 64, 8 if height == 128 else 4, 3
