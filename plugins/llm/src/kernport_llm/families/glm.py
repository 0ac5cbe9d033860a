"""ChatGLM 2 and 3, and GLM-4: a fused gate, and rope on neighbours in half of each head."""

import re
from dataclasses import replace

import kernport as kp
from kernport_llm import rope
from kernport_llm.config import ATTENTION, FEED_FORWARD, QKV, Config, Design
from kernport_llm.families.family import Family
from kernport_llm.files.settings import Settings
from kernport_llm.rope import Rope

_SMALLEST_VOCABULARY_OF_GLM_4 = 150_000  # ChatGLM 2 and 3 have 65,024


class Glm(Family):
    """GLM-4 as transformers saves it. Its GGUF files say that they are chatglm."""

    name = "glm"
    model_types: tuple[str, ...] = ("glm",)
    design = Design(gate="fused")
    interleaved_in_folder = interleaved_in_gguf = partial_rope = True
    defaults = {
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1.5625e-7,
        "partial_rotary_factor": 0.5,
    }

    def from_json(self, settings: Settings) -> Config:
        biases = QKV if settings.flag("attention_bias", True) else frozenset()
        return replace(super().from_json(settings), biases=biases)


class Glm4(Glm):
    """GLM-4 from its release 0414, which has norms after its blocks too."""

    name = "glm4"
    model_types = architectures = ("glm4",)
    design = Design(gate="fused", post_norms=True)
    tensor_names = {
        "post_self_attn_layernorm": "post_attention_norm",
        "post_mlp_layernorm": "post_ffw_norm",
    }


class ChatGlm(Family):
    """The arithmetic of `Glm`, in the terms of the publisher's own code."""

    name = "chatglm"
    model_types = architectures = ("chatglm",)
    design = Glm.design
    interleaved_in_gguf = partial_rope = True
    spellings = {
        "vocab_size": "padded_vocab_size",
        "max_position_embeddings": "seq_length",
        "num_hidden_layers": "num_layers",
        "intermediate_size": "ffn_hidden_size",
        "head_dim": "kv_channels",
        "rms_norm_eps": "layernorm_epsilon",
    }
    defaults = {"kv_channels": 128, "layernorm_epsilon": 1e-5}
    publisher_code = ("modeling_chatglm.ChatGLMForConditionalGeneration",)
    tensor_names = {
        "transformer.embedding.word_embeddings": "token_embd",
        "transformer.encoder.layers": "blk",
        "self_attention.query_key_value": "attn_qkv",
        "self_attention.dense": "attn_output",
        "mlp.dense_h_to_4h": "ffn_up",
        "mlp.dense_4h_to_h": "ffn_down",
        "transformer.encoder.final_layernorm": "output_norm",
        "transformer.output_layer": "output",
    }

    def from_json(self, settings: Settings) -> Config:
        settings.require("position_encoding_2d")  # the first ChatGLM, which is another design
        settings.require("pre_seq_len")
        settings.require("quantization_bit", 0)
        settings.require("apply_residual_connection_post_layernorm", False)
        settings.require("post_layer_norm", True)
        settings.require("rmsnorm", True)
        config = super().from_json(settings)
        if settings.flag("multi_query_attention", False):
            config = replace(config, kv_heads=settings.size("multi_query_group_num", 1))
        if settings.flag("add_bias_linear", False):
            return replace(config, biases=ATTENTION | FEED_FORWARD)
        return replace(config, biases=QKV) if settings.flag("add_qkv_bias", False) else config

    def rope_from_json(self, settings: Settings, head_width: int, context: int) -> Rope:
        ratio = settings.number("rope_ratio", 1)
        if ratio != 1 and _is_chatglm2(settings):
            return Rope(head_width // 2, 10_000, interleaved=True, scaling=rope.linear(ratio))
        return Rope(head_width // 2, 10_000 * ratio, interleaved=True)


def _is_chatglm2(settings: Settings) -> bool:
    """It divides positions by `rope_ratio`, where later models multiply the base by it."""
    if settings.size("padded_vocab_size") >= _SMALLEST_VOCABULARY_OF_GLM_4:
        return False
    versions = set(re.findall("chatglm([23])", settings.text("_name_or_path", "").lower()))
    if len(versions) != 1:
        raise kp.Unsupported(
            f"{settings.path}: ChatGLM 2 and 3 mean different things by rope_ratio, and nothing "
            'shows which this is: set _name_or_path to "chatglm2" or "chatglm3"'
        )
    return versions == {"2"}
