"""Attention in its usual forms. The others come to the graph as their function bodies."""

import kernport as kp
from kernport import Array
from kernport.dtypes import is_float
from kernport_onnx.lowering.arrays import as_type
from kernport_onnx.lowering.registry import decline_if, lowers
from kernport_onnx.nodes import Node


def _by_head(x: Array, heads: int) -> Array:
    if x.ndim == 4:
        return x
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


@lowers("Attention")
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    past_keys: Array | None = None,
    past_values: Array | None = None,
    lengths: Array | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    node: Node,
) -> tuple[Array, Array, Array]:
    decline_if(lengths is not None or len(node.outputs) > 3)
    queries, k, v = _by_head(q, q_num_heads), _by_head(k, kv_num_heads), _by_head(v, kv_num_heads)
    # ONNX aligns the first query with the first new key, and kernport the last with the last.
    decline_if(is_causal and queries.shape[2] != k.shape[2])
    if past_keys is not None:
        k, v = kp.concat([past_keys, k], 2), kp.concat([past_values, v], 2)
    if mask is not None:
        decline_if(mask.shape[-1] != k.shape[2] or not (is_float(mask.dtype) or mask.dtype == bool))
    y = kp.attention(queries, k, v, bool(is_causal), mask, scale, soft_cap=softcap or None)
    if q.ndim == 3:
        y = y.swapaxes(1, 2).reshape(*q.shape[:2], y.shape[1] * y.shape[3])
    return as_type(y, q.dtype), k, v
