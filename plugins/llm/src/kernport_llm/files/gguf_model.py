"""A model in a GGUF file."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import kernport as kp
from kernport_llm import rope
from kernport_llm.checkpoint import Checkpoint, Config, Tensors
from kernport_llm.families import known_family
from kernport_llm.files.gguf import TokenType, read_gguf
from kernport_llm.files.sampling import sampling_from_gguf
from kernport_llm.files.settings import Settings

if TYPE_CHECKING:
    from kernport_llm.text.tokenizer import Tokenizer

# Converters record one end token where a model may have several, so the rest go by name.
_END_TOKENS = frozenset(
    {"</s>", "<|end_of_text|>", "<|endoftext|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>"}
    | {"<eos>", "<end_of_turn>", "<|end|>"}
)
_GLM_END_TOKENS = frozenset({"<|user|>", "<|observation|>"})  # It ends a turn by starting the next.


def open_gguf(path: Path) -> Checkpoint:
    file = read_gguf(path)
    metadata, tensors = file.metadata, Tensors(path, file.tensors)
    if metadata.get("split.count", 0) not in (0, 1):
        raise kp.Unsupported(
            f"{path} is one part of a split GGUF model, which is not supported: "
            "join the parts with `llama-gguf-split --merge`"
        )
    metadata.require("general.type", "model")
    family = known_family(metadata.text("general.architecture"))
    embedding = file.tensors.get("token_embd.weight")
    if embedding is None:
        raise kp.FormatError(f"{path}: the tensor token_embd.weight is missing")
    config = _config(family, metadata.under(f"{family}."), tensors, embedding.shape[0])

    def build_tokenizer() -> "Tokenizer":
        from kernport_llm.text.from_gguf import tokenizer_from_gguf

        return tokenizer_from_gguf(metadata)

    end_ids = _end_ids(family, metadata.under("tokenizer.ggml."))
    return Checkpoint(config, tensors, end_ids, build_tokenizer, sampling_from_gguf(metadata))


def _config(family: str, settings: Settings, tensors: Tensors, vocabulary: int) -> Config:
    width, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    head_width = settings.size("attention.key_length", width // heads)
    config = Config(
        family=family,
        vocabulary=vocabulary,
        context=settings.size("context_length"),
        layers=settings.size("block_count"),
        width=width,
        feed_forward_width=settings.size("feed_forward_length"),
        heads=heads,
        kv_heads=settings.size("attention.head_count_kv", heads),
        head_width=head_width,
        norm_eps=settings.number("attention.layer_norm_rms_epsilon"),
        rope=_rope(settings, tensors, head_width),
        tied="output.weight" not in tensors,
    )
    settings.require("attention.value_length", head_width)
    settings.require("attention.causal", True)
    settings.require("attention.sliding_window", 0)
    settings.require("expert_count", 0)
    settings.require("expert_used_count", 0)
    # Every key under a family's name is there to change its arithmetic, but for these.
    settings.refuse_unread(
        "vocab_size",
        "tensor_data_layout",
        "rope.scaling.finetuned",
        "rope.scaling.original_context_length",
    )
    return config


def _rope(settings: Settings, tensors: Tensors, width: int) -> rope.Rope:
    settings.require("rope.dimension_count", width)
    settings.require("rope.scaling.type", "none", "linear")
    settings.require("rope.scaling.attn_factor", 1)
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1))
    if settings.get("rope.scaling.type") == "none":
        factor = 1
    scaling = rope.linear(factor)
    if "rope_freqs.weight" in tensors:  # llama3 scaling, worked out for each pair
        factors = tensors.vector("rope_freqs.weight", width // 2)
        if not np.all(np.isfinite(factors) & (factors > 0)):
            raise kp.FormatError(f"{settings.path}: rope_freqs.weight is not all positive numbers")
        scaling = rope.linear(factor * factors)
    # Converters reorder the rows of Q and K, so that the two of a pair are neighbours.
    return rope.Rope(width, settings.number("rope.freq_base", 10_000), scaling, interleaved=True)


def _end_ids(family: str, settings: Settings) -> frozenset[int]:
    ids = {id for role in ("eos", "eot", "eom") for id in settings.ids(f"{role}_token_id")}
    if "tokens" in settings and "token_type" in settings:
        names = _END_TOKENS | _GLM_END_TOKENS if "glm" in family else _END_TOKENS
        pairs = zip(
            settings.list_of("tokens", str), settings.list_of("token_type", int), strict=False
        )
        ids |= {
            id
            for id, (token, kind) in enumerate(pairs)
            if token in names and kind == TokenType.CONTROL
        }
    return frozenset(ids)
