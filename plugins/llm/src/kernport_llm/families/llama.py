"""Llama: a pre-norm transformer with rotary positions, grouped-query attention and SwiGLU."""

import kernport as kp
from kernport import Array
from kernport_llm.checkpoint import Config, Tensors
from kernport_llm.families.step import Step


class Llama:
    def __init__(self, config: Config, tensors: Tensors) -> None:
        table = config.vocabulary, config.width
        self.embedding = tensors.matrix("token_embd.weight", *table)
        self.layers = [Layer(config, tensors, f"blk.{index}") for index in range(config.layers)]
        self.norm = Norm(config, tensors, "output_norm")
        self.output = self.embedding if config.tied else tensors.matrix("output.weight", *table)

    def __call__(self, step: Step, cache: Array, outputs: int) -> Array:
        x = kp.gather_rows(self.embedding, step.ids)
        for index, layer in enumerate(self.layers):
            x = layer.attention(layer.attention_norm(x), step, cache[index], residual=x)
            x = layer.feed_forward(layer.feed_forward_norm(x), residual=x)
        return kp.linear(self.norm(x[:, -outputs:]), self.output) if outputs else None


class Layer:
    def __init__(self, config: Config, tensors: Tensors, name: str) -> None:
        self.attention_norm = Norm(config, tensors, f"{name}.attn_norm")
        self.attention = Attention(config, tensors, name)
        self.feed_forward_norm = Norm(config, tensors, f"{name}.ffn_norm")
        self.feed_forward = FeedForward(config, tensors, name)


class Norm:
    def __init__(self, config: Config, tensors: Tensors, name: str) -> None:
        self.weight = tensors.vector(f"{name}.weight", config.width)
        self.eps = config.norm_eps

    def __call__(self, x: Array) -> Array:
        return kp.rms_norm(x, self.weight, eps=self.eps)


class Attention:
    def __init__(self, config: Config, tensors: Tensors, name: str) -> None:
        queries, keys = config.heads * config.head_width, config.kv_heads * config.head_width
        self.query = tensors.matrix(f"{name}.attn_q.weight", queries, config.width)
        self.key = tensors.matrix(f"{name}.attn_k.weight", keys, config.width)
        self.value = tensors.matrix(f"{name}.attn_v.weight", keys, config.width)
        self.output = tensors.matrix(f"{name}.attn_output.weight", config.width, queries)
        self.head_width = config.head_width
        self.interleaved = config.rope.interleaved

    def __call__(self, x: Array, step: Step, cache: Array, residual: Array) -> Array:
        (sequences, tokens, _), keys, values = x.shape, cache[0], cache[1]
        q, k, v = (
            each.reshape(sequences, tokens, -1, self.head_width).swapaxes(1, 2)
            for each in kp.shared_linear(x, self.query, self.key, self.value)
        )
        q = kp.rope(q, step.cos, step.sin, interleaved=self.interleaved)
        k = kp.rope(k, step.cos, step.sin, interleaved=self.interleaved)
        kp.scatter_rows(k, step.positions, out=keys)
        kp.scatter_rows(v, step.positions, out=values)
        heads = kp.attention(q, keys, values, causal=True, lengths=step.lengths)
        joined = heads.swapaxes(1, 2).reshape(sequences, tokens, -1)
        return kp.linear(joined, self.output, residual=residual)


class FeedForward:
    def __init__(self, config: Config, tensors: Tensors, name: str) -> None:
        inner, outer = config.feed_forward_width, config.width
        self.gate = tensors.matrix(f"{name}.ffn_gate.weight", inner, outer)
        self.up = tensors.matrix(f"{name}.ffn_up.weight", inner, outer)
        self.down = tensors.matrix(f"{name}.ffn_down.weight", outer, inner)

    def __call__(self, x: Array, residual: Array) -> Array:
        gate, up = kp.shared_linear(x, self.gate, self.up)
        return kp.linear(kp.swiglu(gate, up), self.down, residual=residual)
