"""Operations on sequences of tokens."""

from typing import Any

from kernport.arguments import (
    as_array,
    as_finite,
    as_flag,
    as_indices,
    as_integer,
    check_axes,
    check_broadcasts,
)
from kernport.devices import Array
from kernport.dispatch import dispatch
from kernport.dtypes import floating, is_float
from kernport.errors import DTypeError, InvalidArgument, ShapeError
from kernport.shortcuts import operation


@operation
def rope(x: Any, cos: Any, sin: Any, interleaved: bool = False, out: Array | None = None) -> Array:
    """Rotate pairs of values in x (..., tokens, width) by angles (..., tokens, pairs).

    Value i pairs with i + pairs, or with its neighbour if `interleaved`. Any values past the
    pairs stay as they are. cos and sin broadcast over the leading axes.
    """
    x, cos, sin = as_array("x", x), as_array("cos", cos), as_array("sin", sin)
    check_axes("x", x, "...", "width")
    check_axes("cos", cos, "...", "pairs")
    if sin.shape != cos.shape:
        raise ShapeError(f"cos has shape {cos.shape}, but sin has shape {sin.shape}")
    if 2 * cos.shape[-1] > x.shape[-1]:
        raise ShapeError(f"cos has {cos.shape[-1]} pairs, but x is only {x.shape[-1]} wide")
    check_broadcasts("cos", cos.shape, (*x.shape[:-1], cos.shape[-1]))
    arguments = x, cos, sin, as_flag("interleaved", interleaved)
    return dispatch("rope", arguments, x.shape, floating(x.dtype), out)


@operation
def attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    mask: Any = None,
    scale: float | None = None,
    lengths: Any = None,
    window: int | None = None,
    soft_cap: float | None = None,
    out: Array | None = None,
) -> Array:
    """softmax(q kᵀ * scale + mask) v, on arrays of (batch, heads, tokens, width).

    k and v may have fewer heads than q, each then serving a group of neighbouring heads.
    `lengths` says how many keys count in each batch entry; the rest, such as the unused part of
    a cache, are never read. If `causal`, the queries are the last tokens of those keys, and none
    sees a later one. `mask` broadcasts to (batch, heads, queries, keys), and is boolean, where
    True attends, or added to the scores. A hidden key or value has no effect, whatever it holds,
    and a query that sees no key gives zeros. `scale` defaults to 1 / sqrt(width). With a `window`,
    a query sees only keys fewer than so many places from its own. A `soft_cap` turns each scaled
    score s into soft_cap * tanh(s / soft_cap), before the mask. The result has the dtype of q.
    """
    q, k, v = as_array("q", q), as_array("k", k), as_array("v", v)
    for name, array in ("q", q), ("k", k), ("v", v):
        check_axes(name, array, "batch", "heads", "tokens", "width")
    batch, heads, tokens, width = q.shape
    groups, keys = k.shape[1:3]
    if (k.shape[0], k.shape[3]) != (batch, width):
        raise ShapeError(f"q {q.shape} and k {k.shape} must agree in batch and width")
    if v.shape[:3] != k.shape[:3]:
        raise ShapeError(f"k {k.shape} and v {v.shape} must agree in all but width")
    if groups == 0 or heads % groups:
        raise ShapeError(f"the {heads} heads of q do not divide among the {groups} of k")
    if mask is not None:
        mask = as_array("mask", mask)
        if mask.dtype != bool and not is_float(mask.dtype):
            raise DTypeError(f"mask must be boolean or floating-point, not {mask.dtype}")
        check_broadcasts("mask", mask.shape, (batch, heads, tokens, keys))
    if lengths is not None:
        lengths = as_indices("lengths", lengths, slice(0, keys + 1))
        if lengths.shape != (batch,):
            raise ShapeError(f"lengths has shape {lengths.shape}, but the batch needs {(batch,)}")
    scale = max(width, 1) ** -0.5 if scale is None else as_finite("scale", scale)
    if window is not None and (window := as_integer("window", window)) < 1:
        raise InvalidArgument(f"window must be at least 1, not {window}")
    if soft_cap is not None and (soft_cap := as_finite("soft_cap", soft_cap)) <= 0:
        raise InvalidArgument(f"soft_cap must be positive, not {soft_cap}")
    arguments = q, k, v, as_flag("causal", causal), mask, scale, lengths, window, soft_cap
    shape = batch, heads, tokens, v.shape[3]
    return dispatch("attention", arguments, shape, floating(q.dtype), out)
