"""Reads which layers see only a sliding window of tokens."""

from collections.abc import Callable
from dataclasses import replace

import kernport as kp
from kernport_llm.config import Config, LayerKind
from kernport_llm.files.settings import Settings
from kernport_llm.rope import Rope

Layers = Callable[[int], bool]


def with_window(
    config: Config, window: int | None, layers: Layers = lambda _: True, rope: Rope | None = None
) -> Config:
    """The model with a window on some layers, and on those perhaps another rope."""
    if not window:
        return config
    return replace(config, kinds=(LayerKind(layers, rope or config.rope, window),))


def all_but_every(period: int) -> Layers:
    return lambda layer: (layer + 1) % period != 0


def sliding_layers(settings: Settings, count: int, otherwise: Layers) -> Layers:
    """Those that `layer_types` in config.json marks, if it is there."""
    if "layer_types" not in settings:
        return otherwise
    if not {"full_attention", "sliding_attention"}.issuperset(settings.list_of("layer_types", str)):
        settings.require("layer_types")
    return marked_layers(settings, "layer_types", count, "sliding_attention")


def marked_layers(settings: Settings, key: str, count: int, mark: object = True) -> Layers:
    """Those that have the `mark` in a list with an entry for each layer."""
    if len(entries := settings.list_of(key, type(mark))) != count:
        raise kp.FormatError(f"{settings.path}: {key} has {len(entries)} entries, not {count}")
    return lambda layer: bool(entries[layer] == mark)


def refuse_sliding_layers(settings: Settings) -> None:
    if "layer_types" in settings and set(settings.list_of("layer_types", str)) != {
        "full_attention"
    }:
        settings.require("layer_types")
