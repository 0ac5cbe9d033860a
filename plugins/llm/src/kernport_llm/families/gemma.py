"""Gemma 3's language model: mostly layers with a window and a rope of their own."""

from dataclasses import replace

from kernport_llm.checkpoint import Tensors
from kernport_llm.config import Config, Design
from kernport_llm.families.family import Family
from kernport_llm.families.rope_settings import scaled_by_json
from kernport_llm.families.windows import (
    all_but_every,
    marked_layers,
    sliding_layers,
    with_window,
)
from kernport_llm.files.settings import Settings
from kernport_llm.rope import Rope

_LAYERS_OF_27B = 62


class Gemma3(Family):
    name = "gemma3"
    model_types, architectures = ("gemma3_text", "gemma3"), ("gemma3",)
    design = Design(activation="gelu_tanh", head_norms=True, post_norms=True)
    spellings = {"hidden_act": "hidden_activation"}
    defaults = {
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }
    tensor_names = {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
        # The models that also see images keep the language model one level down.
        "language_model.lm_head": "output",
    } | {
        f"{prefix}.{part}": name
        for prefix in ("language_model.model", "model.language_model")
        for part, name in {
            "embed_tokens": "token_embd",
            "layers": "blk",
            "norm": "output_norm",
        }.items()
    }
    unused_tensors = r"^(model\.)?(vision_tower|multi_modal_projector)\."

    def text_settings(self, settings: Settings) -> Settings:
        if settings.text("model_type") == "gemma3_text":
            return settings
        tied = settings.flag("tie_word_embeddings", True)
        return settings.section("text_config").with_defaults({"tie_word_embeddings": tied})

    def from_json(self, settings: Settings) -> Config:
        config = replace(
            super().from_json(settings),
            attention_scale=settings.number("query_pre_attn_scalar", 256) ** -0.5,
            logit_cap=settings.optional_number("final_logit_softcapping"),
            norm_offset=1,
        )
        pattern = all_but_every(settings.size("sliding_window_pattern", 6))
        section = settings.section("rope_parameters").section("sliding_attention")
        base = settings.number("rope_local_base_freq", 10_000)
        return with_window(
            _scaled(config),
            settings.optional_size("sliding_window"),
            sliding_layers(settings, config.layers, pattern),
            _rope(section, settings, base, config.head_width, config.context),
        )

    def rope_from_json(self, settings: Settings, head_width: int, context: int) -> Rope:
        sections = settings.section("rope_parameters")
        section = sections.section("full_attention")
        sections.refuse_unread("sliding_attention")
        base = section.number("rope_theta", settings.number("rope_theta", 1_000_000))
        if settings.get("rope_scaling"):
            section = settings.section("rope_scaling")
        return _rope(section, settings, base, head_width, context)

    def from_gguf(self, settings: Settings, tensors: Tensors) -> Config:
        config = super().from_gguf(settings, tensors)
        config = replace(config, logit_cap=settings.optional_number("final_logit_softcapping"))
        if config.layers == _LAYERS_OF_27B:  # The one size with another scale; no key records it.
            config = replace(config, attention_scale=(config.width / config.heads) ** -0.5)
        if isinstance(settings.get(key := "attention.sliding_window_pattern"), list):
            layers = marked_layers(settings, key, config.layers)
        else:
            layers = all_but_every(settings.size(key, 6))
        local = Rope(config.head_width, settings.number("rope.freq_base_swa", 10_000), False)
        window = settings.optional_size("attention.sliding_window")
        return with_window(_scaled(config), window, layers, local)


def _scaled(config: Config) -> Config:
    return replace(config, embedding_scale=config.width**0.5)


def _rope(section: Settings, settings: Settings, base: float, width: int, context: int) -> Rope:
    section.require("partial_rotary_factor", 1)
    plain = Rope(width, section.number("rope_theta", base), interleaved=False)
    return scaled_by_json(plain, section, settings, context)
