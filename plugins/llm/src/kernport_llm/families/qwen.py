"""Qwen2 adds biases to llama's queries, keys and values. Qwen3 has norms on its heads instead."""

from dataclasses import replace

from kernport_llm.checkpoint import Tensors
from kernport_llm.config import ATTENTION, QKV, Config, Design, Experts
from kernport_llm.families.family import Family
from kernport_llm.families.windows import sliding_layers, with_window
from kernport_llm.files.settings import Settings


class Qwen2(Family):
    name = "qwen2"
    model_types = architectures = ("qwen2",)
    defaults = {
        "num_key_value_heads": 32,
        "max_position_embeddings": 32_768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    def from_json(self, settings: Settings) -> Config:
        config = replace(super().from_json(settings), biases=QKV)
        if not (window := _window(settings)):
            return config
        first = settings.count("max_window_layers")
        layers = sliding_layers(settings, config.layers, lambda layer: layer >= first)
        return with_window(config, window, layers)

    def from_gguf(self, settings: Settings, tensors: Tensors) -> Config:
        settings.get("use_parallel_residual")  # Early files say true, though no Qwen has one.
        return super().from_gguf(settings, tensors)


class Qwen3(Qwen2):
    name = "qwen3"
    model_types = architectures = ("qwen3",)
    design = Design(head_norms=True)
    defaults = Qwen2.defaults | {"head_dim": 128}

    def from_json(self, settings: Settings) -> Config:
        return replace(super().from_json(settings), biases=_biases(settings))


class Qwen3Moe(Family):
    name = "qwen3moe"
    model_types, architectures = ("qwen3_moe",), ("qwen3moe",)
    design = Qwen3.design
    defaults = {"num_key_value_heads": 4, "max_position_embeddings": 32_768, "sliding_window": 4096}
    tensor_names = {
        "mlp.gate": "ffn_gate_inp",
        "mlp.experts": "experts",
        "gate_proj": "ffn_gate",
        "up_proj": "ffn_up",
        "down_proj": "ffn_down",
    }

    def from_json(self, settings: Settings) -> Config:
        settings.require("decoder_sparse_step", 1)
        settings.require("mlp_only_layers", [])
        experts = Experts(
            settings.size("num_experts", settings.size("num_local_experts", 128)),
            settings.size("num_experts_per_tok", 8),
            settings.size("moe_intermediate_size", 768),
            settings.flag("norm_topk_prob", False),
        )
        config = replace(super().from_json(settings), biases=_biases(settings), experts=experts)
        return with_window(config, _window(settings))

    def from_gguf(self, settings: Settings, tensors: Tensors) -> Config:
        config, used = super().from_gguf(settings, tensors), settings.size("expert_used_count")
        settings.require("expert_shared_feed_forward_length", 0)
        width = settings.size("expert_feed_forward_length", config.feed_forward_width // used)
        return replace(config, experts=Experts(settings.size("expert_count"), used, width))


def _window(settings: Settings) -> int | None:
    window = settings.optional_size("sliding_window")
    return window if settings.flag("use_sliding_window", False) else None


def _biases(settings: Settings) -> frozenset[str]:
    return ATTENTION if settings.flag("attention_bias", False) else frozenset()
