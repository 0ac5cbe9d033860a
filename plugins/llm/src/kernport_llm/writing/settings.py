"""A model's arithmetic as GGUF's keys. What they cannot say shows when they are read back."""

from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kernport as kp
from kernport_llm.config import Config
from kernport_llm.files.settings import Settings
from kernport_llm.rope import Rope

#: The families whose folders can be converted, and the architecture that their files then have.
ARCHITECTURES = {"mistral": "llama", "glm": "chatglm"} | {
    name: name
    for name in ("llama", "smollm3", "glm4", "qwen2", "qwen3", "qwen3moe", "gemma3", "phi3", "gpt2")
}

Keys = dict[str, Any]
Factors = dict[str, NDArray[np.float64]]


def model_keys(config: Config, settings: Settings) -> tuple[Keys, Factors]:
    """The keys under the architecture, and the tensors in which GGUF keeps some ropes' scaling."""
    is_rms = config.design.norm == "rms"
    keys: Keys = {
        "vocab_size": config.vocabulary,
        "context_length": config.context,
        "block_count": config.layers,
        "embedding_length": config.width,
        "feed_forward_length": config.feed_forward_width,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_width,
        "attention.value_length": config.head_width,
        f"attention.layer_norm_{'rms_' * is_rms}epsilon": config.norm_eps,
    }
    if experts := config.experts:
        keys["expert_count"], keys["expert_used_count"] = experts.count, experts.used
        keys["expert_feed_forward_length"] = experts.width
    if config.logit_cap:
        keys["final_logit_softcapping"] = config.logit_cap
    if config.kinds and config.family in ("gemma3", "phi3"):  # No others have a key for a window.
        (windowed,) = config.kinds
        keys["attention.sliding_window"] = windowed.window
        if config.family == "gemma3" and windowed.rope:
            keys["rope.freq_base_swa"] = windowed.rope.base
            whole = (layer for layer in range(config.layers) if not windowed.includes(layer))
            keys["attention.sliding_window_pattern"] = next(whole, config.layers) + 1
    if not config.ropes:
        return keys, {}
    rope_keys, factors = _rope(config.ropes[0], settings, config)
    return keys | {f"rope.{key}": value for key, value in rope_keys.items()}, factors


def refuse_changes(before: Config, after: Config) -> None:
    """Fluent text from a model that means something else is worse than no file."""
    found = _arithmetic(after)
    for name, wanted in _arithmetic(before).items():
        is_number = isinstance(wanted, float | np.ndarray) and found[name] is not None
        if not (np.allclose(found[name], wanted, 1e-6, 0) if is_number else found[name] == wanted):
            raise kp.Unsupported(
                f"a GGUF file cannot record this {before.family} model's {name.replace('_', ' ')}: "
                "load the folder with --quantize instead"
            )


def _rope(rope: Rope, settings: Settings, config: Config) -> tuple[Keys, Factors]:
    keys: Keys = {"dimension_count": rope.width, "freq_base": float(rope.base)}
    short, long = Rope(rope.width, rope.base, rope.interleaved).frequencies / rope.frequencies
    section = settings.section("rope_scaling" if "rope_scaling" in settings else "rope_parameters")
    if "yarn" in (section.get("rope_type"), section.get("type")):
        original = section.size("original_max_position_embeddings", config.context)
        factor = section.optional_number("factor") or config.context / original
        scaling = {"type": "yarn", "factor": factor, "original_context_length": original}
        return keys | {f"scaling.{key}": value for key, value in scaling.items()}, {}
    if rope.long_scaling and config.family == "phi3":
        keys["scaling.original_context_length"] = int(rope.reach)
        keys["scaling.attn_factor"] = float(rope.magnitude)
        return keys, {"rope_factors_short.weight": short, "rope_factors_long.weight": long}
    if not np.allclose(short, short[0]) and ARCHITECTURES[config.family] == "llama":
        return keys, {"rope_freqs.weight": short}
    if short[0] != 1:
        keys |= {"scaling.type": "linear", "scaling.factor": float(short[0])}
    return keys, {}


def _arithmetic(config: Config) -> dict[str, Any]:
    stored_otherwise = "family", "norm_offset", "transposed", "rope", "kinds", "biases"
    names = [field.name for field in fields(config) if field.name not in stored_otherwise]
    kinds = [config.kind_of(layer) for layer in range(config.layers)]
    ropes = [kind.rope for kind in kinds if kind.rope]
    return {name: getattr(config, name) for name in names} | {
        "attention_scale": config.attention_scale or config.head_width**-0.5,
        "sliding_window": [min(kind.window or config.context, config.context) for kind in kinds],
        "layers_without_rope": [kind.rope is None for kind in kinds],
        "rope_scaling": np.array([[*r.frequencies.flat, r.magnitude, r.reach] for r in ropes]),
    }
