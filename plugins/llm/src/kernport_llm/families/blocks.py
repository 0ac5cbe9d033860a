"""The parts of a layer. Each takes its tensors when it is made, and is a function of kp calls."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

import kernport as kp
from kernport import Array
from kernport_llm.checkpoint import Tensors
from kernport_llm.config import Config, Experts
from kernport_llm.families.step import Step


class Norm:
    def __init__(self, config: Config, tensors: Tensors, name: str, width: int = 0) -> None:
        self.weight = tensors.vector(f"{name}.weight", width := width or config.width)
        self.weight += config.norm_offset
        self.bias = tensors.vector(f"{name}.bias", width) if config.design.norm == "layer" else None
        self.eps = config.norm_eps

    def __call__(self, x: Array) -> Array:
        if self.bias is None:
            return kp.rms_norm(x, self.weight, eps=self.eps)
        return kp.layer_norm(x, self.weight, self.bias, eps=self.eps)


class Linear:
    def __init__(
        self, config: Config, tensors: Tensors, layer: int, name: str, outputs: int, inputs: int
    ) -> None:
        stem = f"blk.{layer}.{name}"
        self.weight = tensors.matrix(f"{stem}.weight", outputs, inputs, config.transposed)
        self.bias = tensors.vector(f"{stem}.bias", outputs) if name in config.biases else None

    def __call__(self, x: Array, activation: str | None = None, residual: Array = None) -> Array:
        return kp.linear(x, self.weight, self.bias, activation, residual)


class Projections:
    """Several products of one input, whose matrices are stored apart or as one that is `fused`."""

    def __init__(
        self,
        config: Config,
        tensors: Tensors,
        layer: int,
        widths: Mapping[str, int],
        fused: str | None,
    ) -> None:
        self.edges = [0, *accumulate(widths.values())]
        self.parts = [
            Linear(config, tensors, layer, name, width, config.width)
            for name, width in ({fused: self.edges[-1]} if fused else widths).items()
        ]

    def __call__(self, x: Array) -> Sequence[Array]:
        if len(self.parts) == 1:
            joined = self.parts[0](x)
            return [joined[..., start:stop] for start, stop in pairwise(self.edges)]
        products = kp.shared_linear(x, *(part.weight for part in self.parts))
        return [
            product if part.bias is None else kp.add(product, part.bias)
            for product, part in zip(products, self.parts, strict=True)
        ]


class Attention:
    def __init__(self, config: Config, tensors: Tensors, layer: int) -> None:
        queries, keys = config.heads * config.head_width, config.kv_heads * config.head_width
        widths = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
        fused = "attn_qkv" if f"blk.{layer}.attn_qkv.weight" in tensors else None
        self.inputs = Projections(config, tensors, layer, widths, fused)
        self.output = Linear(config, tensors, layer, "attn_output", config.width, queries)
        self.query_norm, self.key_norm = (
            Norm(config, tensors, f"blk.{layer}.attn_{name}_norm", config.head_width)
            if config.design.head_norms
            else None
            for name in "qk"
        )
        self.config, self.kind = config, config.kind_of(layer)

    def remember(self, x: Array, step: Step, cache: Array) -> Array:
        """Put the tokens' keys and values in the layer's cache, and give their queries."""
        q, k, v = (
            each.reshape(*x.shape[:2], -1, self.config.head_width).swapaxes(1, 2)
            for each in self.inputs(x)
        )
        kp.scatter_rows(self._placed(k, self.key_norm, step), step.positions, out=cache[0])
        kp.scatter_rows(v, step.positions, out=cache[1])
        return self._placed(q, self.query_norm, step)

    def __call__(self, q: Array, step: Step, cache: Array, bias: Array, residual: Array) -> Array:
        """Attend with the queries of the last tokens. `bias`, if any, is added to the scores."""
        heads = kp.attention(
            q,
            cache[0],
            cache[1],
            causal=True,
            mask=bias,
            scale=self.config.attention_scale,
            lengths=step.lengths,
            window=self.kind.window,
        )
        joined = heads.swapaxes(1, 2).reshape(q.shape[0], q.shape[2], -1)
        return self.output(joined, residual=residual)

    def _placed(self, heads: Array, norm: Norm | None, step: Step) -> Array:
        heads = norm(heads) if norm else heads
        if (rope := self.kind.rope) is None:
            return heads
        cos, sin = step.angles[self.config.ropes.index(rope)]
        return kp.rope(heads, cos, sin, interleaved=rope.interleaved)


class FeedForward:
    def __init__(self, config: Config, tensors: Tensors, layer: int) -> None:
        inner, gate = config.feed_forward_width, config.design.gate
        self.up: Linear | Projections
        if gate == "none":
            self.up = Linear(config, tensors, layer, "ffn_up", inner, config.width)
        else:
            widths, fused = {"ffn_gate": inner, "ffn_up": inner}, gate == "fused"
            self.up = Projections(config, tensors, layer, widths, "ffn_up" if fused else None)
        self.down = Linear(config, tensors, layer, "ffn_down", config.width, inner)
        self.activation = config.design.activation

    def __call__(self, x: Array, residual: Array) -> Array:
        if isinstance(self.up, Linear):
            return self.down(self.up(x, self.activation), residual=residual)
        return self.down(_gated(self.activation, *self.up(x)), residual=residual)


class Mixture:
    """Feed-forward blocks, of which a router picks a few for each token."""

    def __init__(self, config: Config, tensors: Tensors, layer: int, experts: Experts) -> None:
        def stack(name: str, rows: int, columns: int) -> list[kp.Weights]:
            if (stacked := f"blk.{layer}.{name}_exps.weight") in tensors:
                return tensors.matrices(stacked, experts.count, rows, columns)
            apart = (f"blk.{layer}.experts.{each}.{name}.weight" for each in range(experts.count))
            return [tensors.matrix(each, rows, columns) for each in apart]

        # Rounding the router would change which experts it picks.
        router = f"blk.{layer}.ffn_gate_inp.weight"
        self.router = tensors.stored(router, experts.count, config.width)
        self.gates = stack("ffn_gate", experts.width, config.width)
        self.ups = stack("ffn_up", experts.width, config.width)
        self.downs = stack("ffn_down", config.width, experts.width)
        self.experts, self.activation = experts, config.design.activation
        self.once_each = np.ones((experts.used, 1), np.float32)

    def __call__(self, x: Array, residual: Array) -> Array:
        scores = kp.linear(x, self.router)
        if self.experts.normalized:
            scores, choices = kp.top_k(scores, self.experts.used)
            shares = kp.softmax(scores)
        else:
            shares, choices = kp.top_k(kp.softmax(scores), self.experts.used)
        copies = kp.multiply(x[:, :, None], self.once_each)
        gate, up = (kp.expert_linear(copies, choices, *each) for each in (self.gates, self.ups))
        answers = kp.expert_linear(_gated(self.activation, gate, up), choices, *self.downs)
        mixed = kp.sum(kp.multiply(answers, shares[..., None]), axis=2)
        return mixed if residual is None else kp.add(mixed, residual)


def _gated(activation: str, gate: Array, up: Array) -> Array:
    return kp.swiglu(gate, up) if activation == "silu" else kp.geglu(gate, up, "tanh")
