"""The pre-norm transformer that every family here is a case of."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

import kernport as kp
from kernport import Array
from kernport_llm.checkpoint import Tensors, slabs
from kernport_llm.config import Config
from kernport_llm.families.blocks import Attention, FeedForward, Mixture, Norm
from kernport_llm.families.step import Step

_X, _CAP = map(kp.Expression.input, range(2))
_SOFT_CAP = kp.Expression("tanh", _X / _CAP) * _CAP


class Transformer:
    def __init__(self, config: Config, tensors: Tensors) -> None:
        self.embedding = Embedding(config, tensors)
        self.layers = [Layer(config, tensors, index) for index in range(config.layers)]
        self.head = Head(config, tensors, self.embedding.tokens)
        self.slopes = alibi_slopes(config.heads)[:, None, None] if config.alibi else None

    def __call__(self, step: Step, cache: Array, outputs: int) -> Array:
        x, tokens = self.embedding(step), step.ids.shape[1]
        # Softmax ignores a shift of a whole row, so one row of ALiBi's biases serves every query.
        bias = None if self.slopes is None else kp.multiply(step.offsets, self.slopes)
        for index, layer in enumerate(self.layers):
            wanted = outputs if layer is self.layers[-1] else tokens
            x = layer(x, step, cache[index], bias, wanted)
        return self.head(x) if outputs else None


class Embedding:
    def __init__(self, config: Config, tensors: Tensors) -> None:
        self.tokens = tensors.table("token_embd.weight", config.vocabulary, config.width)
        self.scale, count = config.embedding_scale, config.learned_positions
        self.places = tensors.stored("position_embd.weight", count, config.width) if count else None

    def __call__(self, step: Step) -> Array:
        x = kp.gather_rows(self.tokens, step.ids)
        if self.scale != 1:
            x = kp.multiply(x, self.scale)
        if self.places is not None:
            x = kp.add(x, kp.gather_rows(self.places, step.positions[:, 0]))
        return x


class Layer:
    def __init__(self, config: Config, tensors: Tensors, index: int) -> None:
        def norm(name: str) -> Norm:
            return Norm(config, tensors, f"blk.{index}.{name}")

        self.attention_norm = norm("attn_norm")
        self.attention = Attention(config, tensors, index)
        self.feed_forward_norm = norm("ffn_norm")
        self.feed_forward = (
            Mixture(config, tensors, index, config.experts)
            if config.experts
            else FeedForward(config, tensors, index)
        )
        self.after_attention, self.after_feed_forward = (
            norm(name) if config.design.post_norms else None
            for name in ("post_attention_norm", "post_ffw_norm")
        )

    def __call__(self, x: Array, step: Step, cache: Array, bias: Array, wanted: int) -> Array:
        """Add all the tokens to the cache, and go on with the last `wanted` of them."""
        queries = self.attention.remember(self.attention_norm(x), step, cache)
        if not wanted:
            return None
        attend = partial(self.attention, queries[:, :, -wanted:], step, cache, bias)
        x = _added(x[:, -wanted:], attend, self.after_attention)
        feed_forward = partial(self.feed_forward, self.feed_forward_norm(x))
        return _added(x, feed_forward, self.after_feed_forward)


def _added(x: Array, block: Callable[[Array], Array], norm: Norm | None) -> Array:
    """x plus a block's result. With no norm between, the block's last product adds it."""
    return block(x) if norm is None else kp.add(norm(block(None)), x)


class Head:
    def __init__(self, config: Config, tensors: Tensors, embedding: kp.Weights) -> None:
        self.norm = Norm(config, tensors, "output_norm")
        self.weight = (
            embedding if config.tied else tensors.matrix("output.weight", *embedding.shape)
        )
        # Scaling the logits, and not the rows, leaves quantized weights as they are.
        self.row_lengths = _row_lengths(self.weight) if config.unit_output else None
        self.cap = config.logit_cap

    def __call__(self, x: Array) -> Array:
        logits = kp.linear(self.norm(x), self.weight)
        if self.row_lengths is not None:
            logits = kp.divide(logits, self.row_lengths)
        return kp.elementwise(_SOFT_CAP, logits, self.cap) if self.cap else logits


def _row_lengths(matrix: kp.Weights) -> NDArray[np.float32]:
    indices = np.arange(matrix.shape[0])
    parts = (kp.gather_rows(matrix, indices[rows]) for rows in slabs(matrix))
    squares = np.concatenate([np.vecdot(part, part) for part in parts])
    return np.array(np.maximum(np.sqrt(squares), 1e-12), np.float32)


def alibi_slopes(heads: int) -> NDArray[np.float32]:
    """A geometric series down to 1/256 for a power of two of heads. The rest fall in its gaps."""
    whole = 1 << heads.bit_length() - 1
    steps = np.concatenate([np.arange(whole) + 1, np.arange(heads - whole) + 0.5])
    return np.array(2 ** (-8 * steps / whole), np.float32)
