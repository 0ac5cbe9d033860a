"""GPT-2: learned positions, layer norms, biases throughout and no gate."""

from dataclasses import replace

from kernport_llm.checkpoint import Tensors
from kernport_llm.config import ATTENTION, FEED_FORWARD, Config, Design
from kernport_llm.families.family import Family
from kernport_llm.files.settings import Settings

_OUTSIDE_LAYERS = {"wte": "token_embd", "wpe": "position_embd", "h": "blk", "ln_f": "output_norm"}


class Gpt2(Family):
    name = "gpt2"
    model_types = architectures = ("gpt2",)
    design = Design(norm="layer", activation="gelu_tanh", gate="none")
    spellings = {
        "max_position_embeddings": "n_positions",
        "num_hidden_layers": "n_layer",
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_attention_heads": "n_head",
        "hidden_act": "activation_function",
        "rms_norm_eps": "layer_norm_epsilon",
    }
    defaults = {"n_positions": 1024, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}
    tensor_names = {
        **_OUTSIDE_LAYERS,
        **{f"transformer.{part}": name for part, name in _OUTSIDE_LAYERS.items()},
        "ln_1": "attn_norm",
        "attn.c_attn": "attn_qkv",
        "attn.c_proj": "attn_output",
        "ln_2": "ffn_norm",
        "mlp.c_fc": "ffn_up",
        "mlp.c_proj": "ffn_down",
    }
    unused_tensors = r"\.attn\.(masked_)?bias$"  # the causal mask

    def from_json(self, settings: Settings) -> Config:
        settings.require("scale_attn_weights", True)
        settings.require("scale_attn_by_inverse_layer_idx", False)
        return replace(_with_positions(super().from_json(settings)), transposed=True)

    def from_gguf(self, settings: Settings, tensors: Tensors) -> Config:
        return _with_positions(super().from_gguf(settings, tensors))

    def rope_from_json(self, *_: object) -> None:
        return None

    def rope_from_gguf(self, *_: object) -> None:
        return None


def _with_positions(config: Config) -> Config:
    return replace(config, learned_positions=config.context, biases=ATTENTION | FEED_FORWARD)
