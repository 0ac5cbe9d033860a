"""Reads a model's rope from config.json or from a GGUF file."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

import kernport as kp
from kernport_llm import rope
from kernport_llm.checkpoint import Tensors
from kernport_llm.files.settings import Settings
from kernport_llm.rope import Rope

_ORIGINAL = "original_max_position_embeddings"


def scaled_by_json(plain: Rope, section: Settings, settings: Settings, context: int) -> Rope:
    """The rope as `section` stretches it, which is `rope_scaling` or its like in `settings`."""
    key = "rope_type" if "rope_type" in section else "type"
    section.require(key, "default", "linear", "llama3", "yarn", "longrope", "su")
    original = settings.size(_ORIGINAL, section.size(_ORIGINAL, context))
    match section.get(key):
        case "linear":
            scaled = replace(plain, scaling=rope.linear(section.number("factor")))
        case "llama3":
            low, high = _ordered(section, "low_freq_factor", "high_freq_factor")
            scaling = rope.llama3(section.number("factor"), low, high, original)
            scaled = replace(plain, scaling=scaling)
        case "yarn":
            factor = section.optional_number("factor") or context / original
            scaled = _yarn(plain, section, "", factor, original)
            upper, lower = map(section.optional_number, ("mscale", "mscale_all_dim"))
            if upper and lower:
                ratio = rope.yarn_magnitude(factor, upper) / rope.yarn_magnitude(factor, lower)
                scaled = replace(scaled, magnitude=ratio)
        case "longrope" | "su":
            short, long = (
                _factors(section, name, section.numbers(name), plain)
                for name in ("short_factor", "long_factor")
            )
            factor = section.optional_number("factor") or context / original
            scaled = _longrope(plain, short, long, original)
            scaled = replace(scaled, magnitude=rope.longrope_magnitude(factor, original))
        case _:
            scaled = plain
    if section.get(key) in ("yarn", "longrope", "su"):
        magnitude = section.optional_number("attention_factor") or scaled.magnitude
        scaled = replace(scaled, magnitude=magnitude)
    section.refuse_unread("type", "finetuned")
    return scaled


def scaled_by_gguf(plain: Rope, settings: Settings, tensors: Tensors, context: int) -> Rope:
    def stored(name: str) -> NDArray[np.float64]:
        return _factors(settings, name, tensors.vector(name, plain.width // 2), plain)

    settings.require("rope.scaling.type", "none", "linear", "yarn", "longrope")
    kind = settings.get("rope.scaling.type")
    new, old = map(settings.optional_number, ("rope.scaling.factor", "rope.scale_linear"))
    factor = 1 if kind == "none" else new or old or 1
    original = settings.size("rope.scaling.original_context_length", context)
    if kind == "yarn":
        settings.require("rope.scaling.yarn_ext_factor", 1)
        scaled = _yarn(plain, settings, "rope.scaling.yarn_", factor, original)
    elif kind == "longrope" or "rope_factors_long.weight" in tensors:
        short, long = (factor * stored(f"rope_factors_{each}.weight") for each in ("short", "long"))
        scaled = _longrope(plain, short, long, original)
    elif "rope_freqs.weight" in tensors:  # llama3 scaling, worked out for each pair
        scaled = replace(plain, scaling=rope.linear(factor * stored("rope_freqs.weight")))
    else:
        scaled = replace(plain, scaling=rope.linear(factor))
    magnitude = scaled.magnitude * settings.number("rope.scaling.attn_factor", 1)
    return replace(scaled, magnitude=magnitude)


def _yarn(plain: Rope, settings: Settings, prefix: str, factor: float, original: int) -> Rope:
    low, high = _ordered(settings, f"{prefix}beta_slow", f"{prefix}beta_fast", (1, 32))
    if plain.base <= 1:
        raise kp.FormatError(f"{settings.path}: YaRN needs a rope base above 1, not {plain.base}")
    whole = settings.flag(f"{prefix}truncate", True)
    scaling = rope.yarn(factor, low, high, original, plain.base, whole)
    return replace(plain, scaling=scaling, magnitude=rope.yarn_magnitude(factor))


def _longrope(
    plain: Rope, short: NDArray[np.float64], long: NDArray[np.float64], original: int
) -> Rope:
    return replace(
        plain, scaling=rope.linear(short), long_scaling=rope.linear(long), reach=original
    )


def _ordered(
    settings: Settings, lower: str, upper: str, defaults: Sequence[float | None] = (None, None)
) -> tuple[float, float]:
    low, high = map(settings.number, (lower, upper), defaults)
    if low > high:
        raise kp.FormatError(f"{settings.path}: {lower} is above {upper}")
    return low, high


def _factors(
    settings: Settings, name: str, values: Sequence[float] | NDArray[np.float32], plain: Rope
) -> NDArray[np.float64]:
    factors, pairs = np.asarray(values), plain.width // 2
    if len(factors) != pairs or not np.all(np.isfinite(factors) & (factors > 0)):
        raise kp.FormatError(f"{settings.path}: {name} is not {pairs} positive numbers")
    return factors.astype(np.float64)
