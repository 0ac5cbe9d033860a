"""Baichuan 1 and 2: llama's blocks, with rope in the 7B models and ALiBi in the 13B ones."""

from dataclasses import replace

import kernport as kp
from kernport_llm.checkpoint import Tensors
from kernport_llm.config import Config
from kernport_llm.families.family import Family
from kernport_llm.files.settings import Settings

_LAYERS_OF_7B, _LAYERS_OF_13B = 32, 40
VOCABULARY_OF_BAICHUAN_2 = 125_696  # before any that fine-tuning adds; Baichuan 1 has 64,000


class Baichuan(Family):
    name = "baichuan"
    model_types = architectures = ("baichuan",)
    interleaved_in_gguf = True
    publisher_code = (
        "modeling_baichuan.BaiChuanForCausalLM",
        "modeling_baichuan.BaichuanForCausalLM",
    )
    tensor_names = {"self_attn.W_pack": "attn_qkv"}

    def from_json(self, settings: Settings) -> Config:
        context = settings.size("max_position_embeddings", settings.size("model_max_length", 4096))
        return _by_size(replace(super().from_json(settings), context=context), settings)

    def from_gguf(self, settings: Settings, tensors: Tensors) -> Config:
        return _by_size(super().from_gguf(settings, tensors), settings)


def _by_size(config: Config, settings: Settings) -> Config:
    """The models differ in their publisher's code, and no setting says how."""
    if config.layers not in (_LAYERS_OF_7B, _LAYERS_OF_13B):
        raise kp.Unsupported(
            f"{settings.path}: a Baichuan model with {config.layers} layers is not supported, "
            f"as only {_LAYERS_OF_7B} or {_LAYERS_OF_13B} show whether it has rope or ALiBi"
        )
    config = replace(config, unit_output=config.vocabulary >= VOCABULARY_OF_BAICHUAN_2)
    return replace(config, rope=None, alibi=True) if config.layers == _LAYERS_OF_13B else config
