"""A model in a folder, as transformers saves it: config.json, safetensors and a tokenizer."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import kernport as kp
from kernport_llm import rope
from kernport_llm.checkpoint import Checkpoint, Config, Tensor, Tensors
from kernport_llm.families import known_family
from kernport_llm.files.safetensors import read_safetensors
from kernport_llm.files.sampling import sampling_from_folder
from kernport_llm.files.settings import Settings

if TYPE_CHECKING:
    from kernport_llm.text.tokenizer import Tokenizer

FILES = [
    "added_tokens.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
]

_GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "model.norm": "output_norm",
    "lm_head": "output",
}
_NAME_PART = re.compile("|".join(map(re.escape, _GGUF_NAMES)))


def open_folder(folder: Path) -> Checkpoint:
    if not (folder / "config.json").is_file() and (found := sorted(folder.glob("*.gguf"))):
        raise kp.FileError(f"{folder} is a folder: name a GGUF file in it, such as {found[0]}")
    config = read_config(folder / "config.json")
    tensors = Tensors(folder, _tensors(folder, config.tied))

    def build_tokenizer() -> "Tokenizer":
        from kernport_llm.text.from_folder import tokenizer_from_folder

        return tokenizer_from_folder(folder)

    generation = Settings.from_json(folder / "generation_config.json", optional=True)
    return Checkpoint(
        config, tensors, _end_ids(folder), build_tokenizer, sampling_from_folder(generation)
    )


def read_config(path: Path) -> Config:
    """Where a setting is absent, the default is the one that transformers would use."""
    settings = Settings.from_json(path)
    family = known_family(settings.text("model_type"))
    settings.require("hidden_act", "silu", "swish")
    settings.require("is_causal", True)
    for switch in ("attention_bias", "mlp_bias", "rope_interleaved", "use_bidirectional_attention"):
        settings.require(switch, False)
    for feature in ("num_local_experts", "quantization", "quantization_config", "sliding_window"):
        settings.require(feature)
    settings.section("auto_map").require("AutoModelForCausalLM")  # the publisher's own code

    width, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    head_width = settings.size("head_dim", width // heads)
    return Config(
        family=family,
        vocabulary=settings.size("vocab_size"),
        context=settings.size("max_position_embeddings", 2048),
        layers=settings.size("num_hidden_layers"),
        width=width,
        feed_forward_width=settings.size("intermediate_size"),
        heads=heads,
        kv_heads=settings.size("num_key_value_heads", heads),
        head_width=head_width,
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        rope=_rope(settings, head_width),
        tied=settings.flag("tie_word_embeddings", False),
    )


def _rope(settings: Settings, width: int) -> rope.Rope:
    # transformers 5 renamed `rope_scaling`, and moved `rope_theta` into it.
    section = settings.section(
        "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    )
    for place in (settings, section):
        place.require("partial_rotary_factor", 1)
    base = (section if "rope_theta" in section else settings).number("rope_theta", 10_000)

    kind = "rope_type" if "rope_type" in section else "type"
    section.require(kind, "default", "linear", "llama3")
    match section.get(kind):
        case "linear":
            scaling = rope.linear(section.number("factor"))
        case "llama3":
            low, high = section.number("low_freq_factor"), section.number("high_freq_factor")
            if low > high:
                raise kp.FormatError(f"{settings.path}: low_freq_factor is above high_freq_factor")
            original_context = section.size("original_max_position_embeddings")
            scaling = rope.llama3(section.number("factor"), low, high, original_context)
        case _:
            scaling = rope.linear(1)
    section.refuse_unread("type", "original_max_position_embeddings")
    return rope.Rope(width, base, scaling, interleaved=False)


def _tensors(folder: Path, tied: bool) -> dict[str, Tensor]:
    tensors = {
        _NAME_PART.sub(lambda part: _GGUF_NAMES[part[0]], tensor.name): tensor
        for tensor in read_safetensors(folder)
        if not tensor.name.endswith("rotary_emb.inv_freq")  # follows from the settings
    }
    if tied and (output := tensors.pop("output.weight", None)):
        embedding = tensors.setdefault("token_embd.weight", output)
        if embedding is not output and embedding.data != output.data:
            raise kp.FormatError(
                f"{folder}: config.json sets tie_word_embeddings, but lm_head.weight differs from "
                "the embedding; set it to false to use lm_head.weight"
            )
    return tensors


def _end_ids(folder: Path) -> frozenset[int]:
    ids = set()
    for name in ("config.json", "generation_config.json"):
        ids.update(Settings.from_json(folder / name, optional=True).ids("eos_token_id"))
    # Many fine-tuned models name their end of turn to the tokenizer alone.
    tokenizer = Settings.from_json(folder / "tokenizer_config.json", optional=True)
    added, eos = tokenizer.section("added_tokens_decoder"), tokenizer.token("eos_token")
    ids.update(int(id) for id in added if id.isdecimal() and eos and added.token(id) == eos)
    return frozenset(ids)
