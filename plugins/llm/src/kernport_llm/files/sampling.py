"""How a model's publisher wants it sampled."""

import logging
import math

from kernport_llm.files.settings import Settings
from kernport_llm.sampling import RANGES

GGUF_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_RANGES = RANGES | {"top_k": (1, math.inf)}

# What else changes transformers' choice of tokens, each with the value at which it does not.
_NOT_APPLIED: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
}
_NOT_APPLIED_TO_DRAWS = {"epsilon_cutoff": 0, "eta_cutoff": 0, "typical_p": 1}


def sampling_from_folder(generation: Settings) -> dict[str, float]:
    """As in transformers, all but the penalty counts only with `do_sample`."""
    _warn_of_the_rest(generation)
    chosen = _read(generation, {option: option for option in GGUF_KEYS})
    if generation.flag("do_sample", False):
        return _in_effect({"temperature": 1.0, "top_k": 50} | chosen)
    greedy = {"temperature": 0.0} if "do_sample" in generation else {}
    return _in_effect(greedy | {key: chosen[key] for key in chosen.keys() & {"repetition_penalty"}})


def sampling_from_gguf(metadata: Settings) -> dict[str, float]:
    """Converters leave out `do_sample`, but a model that narrows its draws means to make some."""
    chosen = _in_effect(_read(metadata.under("general.sampling."), GGUF_KEYS))
    return {"temperature": 1.0} | chosen if chosen.keys() & {"top_k", "top_p", "min_p"} else chosen


def _warn_of_the_rest(generation: Settings) -> None:
    idle = _NOT_APPLIED | (_NOT_APPLIED_TO_DRAWS if generation.flag("do_sample", False) else {})
    if keys := [key for key, value in idle.items() if generation.get(key) not in (None, value)]:
        logging.getLogger("kernport").warning(
            "%s sets %s, which kernport does not apply, so answers may differ from transformers'",
            generation.path,
            ", ".join(keys),
        )


def _read(settings: Settings, keys: dict[str, str]) -> dict[str, float]:
    def valid(value: float) -> bool:
        return type(value) is int or (type(value) is float and math.isfinite(value))

    return {
        option: settings.checked(key, None, "a number", valid)
        for option, key in keys.items()
        if key in settings
    }


def _in_effect(options: dict[str, float]) -> dict[str, float]:
    """A value out of range, such as a top_k of -1, is how files turn an option off."""
    return {
        key: int(value) if key == "top_k" else value
        for key, value in options.items()
        if _RANGES[key][0] <= value <= _RANGES[key][1]
    }
