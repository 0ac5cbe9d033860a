"""How a model's publisher wants it sampled."""

import math

from kernport_llm.files.settings import Settings

_GGUF_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def sampling_from_folder(generation: Settings) -> dict[str, float]:
    """As in transformers, all but the penalty counts only with `do_sample`."""
    chosen = _read(generation, {option: option for option in _GGUF_KEYS})
    if generation.flag("do_sample", False):
        return _in_effect({"temperature": 1.0, "top_k": 50} | chosen)
    greedy = {"temperature": 0.0} if "do_sample" in generation else {}
    return greedy | {key: chosen[key] for key in chosen.keys() & {"repetition_penalty"}}


def sampling_from_gguf(metadata: Settings) -> dict[str, float]:
    return _in_effect(_read(metadata.under("general.sampling."), _GGUF_KEYS))


def _read(settings: Settings, keys: dict[str, str]) -> dict[str, float]:
    def valid(value: float) -> bool:
        return type(value) is int or (type(value) is float and math.isfinite(value))

    return {
        option: settings.checked(key, None, "a number", valid)
        for option, key in keys.items()
        if key in settings
    }


def _in_effect(options: dict[str, float]) -> dict[str, float]:
    """A top_k of 0 or -1 is how files turn it off."""
    return {key: value for key, value in options.items() if key != "top_k" or value > 0}
