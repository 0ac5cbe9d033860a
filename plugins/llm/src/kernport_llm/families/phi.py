"""Phi-3, and Phi-4 after it: llama's blocks with fused matrices."""

from kernport_llm.checkpoint import Tensors
from kernport_llm.config import Config, Design
from kernport_llm.families.family import Family
from kernport_llm.families.windows import with_window
from kernport_llm.files.settings import Settings


class Phi3(Family):
    name = "phi3"
    model_types = architectures = ("phi3",)
    design = Design(gate="fused")
    partial_rope = True
    defaults = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    publisher_code = ("modeling_phi3.Phi3ForCausalLM",)
    tensor_names = {"self_attn.qkv_proj": "attn_qkv"}

    def from_json(self, settings: Settings) -> Config:
        return with_window(super().from_json(settings), settings.optional_size("sliding_window"))

    def from_gguf(self, settings: Settings, tensors: Tensors) -> Config:
        window = settings.optional_size("attention.sliding_window")
        return with_window(super().from_gguf(settings, tensors), window)
