"""Attention. A node that also gives its scores comes to the graph as its function body."""

import math

import kernport as kp
from kernport import Array
from kernport.dtypes import is_float
from kernport_graph import arange
from kernport_onnx.lowering.arrays import as_type, constant, padded
from kernport_onnx.lowering.registry import decline_if, lowers
from kernport_onnx.messages import pb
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
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = pb.TensorProto.FLOAT,
    node: Node,
) -> tuple[Array, Array, Array]:
    decline_if(len(node.outputs) > 3 or softmax_precision != pb.TensorProto.FLOAT)
    queries, k, v = _by_head(q, q_num_heads), _by_head(k, kv_num_heads), _by_head(v, kv_num_heads)
    count, new = queries.shape[2], k.shape[2]
    if past_keys is not None:
        k, v = kp.concat([past_keys, k], 2), kp.concat([past_values, v], 2)
    total = k.shape[2]
    if mask is not None:
        decline_if(not (is_float(mask.dtype) or mask.dtype == bool))
        if mask.shape[-1] < total and (node.version >= 24 or mask.shape[-1] != 1):
            mask = padded(mask, mask.ndim - 1, 0, total - mask.shape[-1], _hidden(mask))

    # Without lengths, ONNX aligns the first query with the first new key. kernport always aligns
    # the last with the last.
    causal = bool(is_causal and (lengths is not None or count == new))
    before, after = left_window_size, -1 if causal else 0 if is_causal else right_window_size
    if before >= 0 or after >= 0:
        first = total - new if lengths is None else kp.subtract(lengths, count)[:, None, None, None]
        ahead = kp.subtract(arange(total), kp.add(arange(count)[:, None], first))
        for distance, most in (kp.neg(ahead), before), (ahead, after):
            if most >= 0:
                near = kp.less_equal(distance, most)
                mask = near if mask is None else kp.where(near, mask, _hidden(mask))

    y = kp.attention(queries, k, v, causal, mask, scale, lengths, soft_cap=softcap or None)
    if q.ndim == 3:
        y = y.swapaxes(1, 2).reshape(*q.shape[:2], y.shape[1] * y.shape[3])
    return as_type(y, q.dtype), k, v


def _hidden(mask: Array) -> Array:
    return constant(False if mask.dtype == bool else -math.inf, mask.dtype)
