"""Llama 1 to 3 and the models that share their blocks."""

from dataclasses import replace

from kernport_llm.checkpoint import Tensors
from kernport_llm.config import ATTENTION, FEED_FORWARD, Config, LayerKind
from kernport_llm.families.family import Family
from kernport_llm.families.windows import all_but_every, marked_layers, with_window
from kernport_llm.files.settings import Settings


class Llama(Family):
    name = "llama"
    model_types = architectures = ("llama",)
    interleaved_in_gguf = True

    def from_json(self, settings: Settings) -> Config:
        groups = {"attention_bias": ATTENTION, "mlp_bias": FEED_FORWARD}
        biases = [names for key, names in groups.items() if settings.flag(key, False)]
        return replace(super().from_json(settings), biases=frozenset[str]().union(*biases))


class Mistral(Family):
    """Its GGUF files say that they are llama."""

    name = "mistral"
    model_types = ("mistral",)
    defaults = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    }

    def from_json(self, settings: Settings) -> Config:
        settings.require("layer_types")
        return with_window(super().from_json(settings), settings.optional_size("sliding_window"))


class SmolLM3(Llama):
    """Some layers, by default every fourth, have no rope. SmolLM and SmolLM2 are plain llama."""

    name = "smollm3"
    model_types = architectures = ("smollm3",)
    defaults = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "rope_theta": 2_000_000,
        "tie_word_embeddings": True,
    }

    def from_json(self, settings: Settings) -> Config:
        config = super().from_json(settings)
        turns = all_but_every(settings.size("no_rope_layer_interval", 4))
        if "no_rope_layers" in settings:  # Despite its name, it has 1 for a layer with rope.
            turns = marked_layers(settings, "no_rope_layers", config.layers, 1)
        return replace(config, rope=None, kinds=(LayerKind(turns, config.rope),))

    def from_gguf(self, settings: Settings, tensors: Tensors) -> Config:
        config, turns = super().from_gguf(settings, tensors), all_but_every(4)
        if "attention.rope_pattern" in settings:
            turns = marked_layers(settings, "attention.rope_pattern", config.layers)
        return replace(config, rope=None, kinds=(LayerKind(turns, config.rope),))
