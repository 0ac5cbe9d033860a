"""A model's arithmetic, in the same terms whatever its family and the format of its files."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import kernport as kp
from kernport_llm.rope import Rope

#: The GGUF names of the matrices in a layer, in groups that have biases or lack them together.
QKV = frozenset({"attn_q", "attn_k", "attn_v", "attn_qkv"})
ATTENTION = QKV | {"attn_output"}
FEED_FORWARD = frozenset({"ffn_gate", "ffn_up", "ffn_down"})


@dataclass(frozen=True)
class Design:
    """The blocks that all models of a family are made of. The defaults are llama's."""

    norm: Literal["rms", "layer"] = "rms"
    activation: Literal["silu", "gelu_tanh"] = "silu"
    gate: Literal["apart", "fused", "none"] = "apart"  # a fused one is the first half of ffn_up
    head_norms: bool = False  # on each head of the queries and keys
    post_norms: bool = False  # on what attention and the feed-forward add to the residual


@dataclass(frozen=True)
class LayerKind:
    """How some of the layers see earlier tokens."""

    includes: Callable[[int], bool]  # of a layer's index
    rope: Rope | None
    window: int | None = None


@dataclass(frozen=True)
class Experts:
    count: int
    used: int  # by each token
    width: int
    normalized: bool = True  # whether the shares of those used add up to 1

    def __post_init__(self) -> None:
        if self.used > self.count:
            raise kp.FormatError(f"a token cannot use {self.used} of {self.count} experts")


@dataclass(frozen=True)
class Config:
    family: str
    vocabulary: int
    context: int
    layers: int
    width: int
    feed_forward_width: int
    heads: int
    kv_heads: int
    head_width: int
    norm_eps: float
    rope: Rope | None
    tied: bool  # whether the embedding also projects to logits

    design: Design
    biases: frozenset[str] = frozenset()  # the matrices of a layer that have one
    kinds: tuple[LayerKind, ...] = ()  # Any other layer has `rope`, and sees every token.
    experts: Experts | None = None
    alibi: bool = False
    learned_positions: int = 0  # the rows of a table that is added to the embedding
    embedding_scale: float = 1
    attention_scale: float | None = None  # if not 1 / sqrt(head_width)
    logit_cap: float | None = None
    unit_output: bool = False  # whether each row of the output matrix counts as of length 1
    norm_offset: float = 0  # what to add to the stored weights of norms
    transposed: bool = False  # whether the layers' matrices are stored (inputs, outputs)

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise kp.FormatError(
                f"{self.heads} attention heads cannot share {self.kv_heads} key-value heads evenly"
            )
        for rope in self.ropes:
            if rope.width % 2 or not 0 < rope.width <= self.head_width:
                raise kp.FormatError(
                    f"rope cannot turn {rope.width} of a head's {self.head_width} values in pairs"
                )
        if 0 < self.learned_positions < self.context:
            raise kp.InvalidArgument(
                f"the context cannot be {self.context}: "
                f"the model has learned only {self.learned_positions} positions"
            )

    @cached_property
    def ropes(self) -> list[Rope]:
        every = self.rope, *(kind.rope for kind in self.kinds)
        return [rope for rope in dict.fromkeys(every) if rope]

    def kind_of(self, layer: int) -> LayerKind:
        every = *self.kinds, LayerKind(lambda _: True, self.rope)
        return next(kind for kind in every if kind.includes(layer))
