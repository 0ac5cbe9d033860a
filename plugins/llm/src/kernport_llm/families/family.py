"""What a family declares, and how its files are read where it declares nothing: as llama's are."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import kernport as kp
from kernport_llm.checkpoint import Tensors
from kernport_llm.config import ATTENTION, FEED_FORWARD, Config, Design
from kernport_llm.families.rope_settings import scaled_by_gguf, scaled_by_json
from kernport_llm.families.step import Network
from kernport_llm.families.transformer import Transformer
from kernport_llm.families.windows import refuse_sliding_layers
from kernport_llm.files.settings import Settings
from kernport_llm.rope import Rope

_ACTIVATIONS = {
    "silu": ("silu", "swish"),
    "gelu_tanh": ("gelu_pytorch_tanh", "gelu_new", "gelu_fast"),
}

#: Parts of a tensor's name in a folder, and what GGUF has in their places.
TENSOR_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "model.norm": "output_norm",
    "lm_head": "output",
}

# Settings of config.json that change the arithmetic, and the values at which they do not.
# Whichever of them a family does not read must be absent or have such a value.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "add_cross_attention": (False,),
    "attention_bias": (False,),
    "attn_logit_softcapping": (),
    "dual_chunk_attention_config": (),
    "final_logit_softcapping": (),
    "is_causal": (True,),
    "mlp_bias": (False,),
    "num_local_experts": (),
    "partial_rotary_factor": (1,),
    "per_layer_config": ({},),
    "quantization": (),
    "quantization_config": (),
    "rope_interleaved": (False,),
    "rope_scaling": (),
    "sliding_window": (),
    "use_bidirectional_attention": (False,),
}


class Family:
    """Subclass this, and say how the family differs from llama."""

    name: str
    #: What the family's files have as `model_type` in config.json, and `general.architecture`.
    model_types: tuple[str, ...] = ()
    architectures: tuple[str, ...] = ()

    design = Design()
    #: Whether rope pairs neighbours, in a folder and in GGUF, whose converters may reorder rows.
    interleaved_in_folder = False
    interleaved_in_gguf = False
    partial_rope = False  # whether rope may turn only a part of each head

    #: How config.json spells llama's settings, and what they are when it leaves them out.
    spellings: Mapping[str, str] = {}
    defaults: Mapping[str, Any] = {}
    #: The classes in `auto_map` whose arithmetic this is. Any other code is refused.
    publisher_code: tuple[str, ...] = ()
    #: Additions to `TENSOR_NAMES`, and a pattern for a folder's tensors that take no part.
    tensor_names: Mapping[str, str] = {}
    unused_tensors = r"\.inv_freq$"

    def read_json(self, settings: Settings) -> Config:
        """The model that a config.json describes."""
        code = settings.section("auto_map")
        if code.text("AutoModelForCausalLM", "").rpartition("--")[2] not in self.publisher_code:
            code.require("AutoModelForCausalLM")
        text = self.text_settings(settings).with_defaults(self.defaults)
        config = self.from_json(text)
        text.require_if_unread(_NEUTRAL)
        settings.require("quantization_config")
        settings.require("quantization")
        if not any(kind.window for kind in config.kinds):
            refuse_sliding_layers(text)
        return config

    def read_gguf(self, settings: Settings, tensors: Tensors) -> Config:
        """The model that the keys under its architecture describe."""
        config = self.from_gguf(settings, tensors)
        settings.require("attention.value_length", config.head_width)
        counts = "attention.sliding_window", "expert_count", "expert_used_count"
        settings.require_if_unread({"attention.causal": (True,)} | dict.fromkeys(counts, (0,)))
        # Every such key is there to change the arithmetic, but for these.
        settings.refuse_unread("vocab_size", "tensor_data_layout", "rope.scaling.finetuned")
        return config

    def renaming(self) -> Callable[[str], str]:
        """A function from the name of a tensor in a folder to its name in GGUF."""
        names = {**TENSOR_NAMES, **self.tensor_names}
        parts = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        pattern = re.compile(rf"\b(?:{parts})\b")
        return lambda name: pattern.sub(lambda part: names[part[0]], name)

    def build(self, config: Config, tensors: Tensors) -> Network:
        return Transformer(config, tensors)

    def text_settings(self, settings: Settings) -> Settings:
        """The part of config.json that is about the language model."""
        return settings

    def from_json(self, settings: Settings) -> Config:
        """Extend this to read the family's own settings. Defaults are those of transformers."""

        def size(key: str, default: int | None = None) -> int:
            return settings.size(self._spelled(key), default)

        settings.require(self._spelled("hidden_act"), *_ACTIVATIONS[self.design.activation])
        width, heads = size("hidden_size"), size("num_attention_heads")
        head_width = size("head_dim", width // heads)
        context = size("max_position_embeddings", 2048)
        ungated_width = 4 * width if self.design.gate == "none" else None
        return Config(
            family=self.name,
            vocabulary=size("vocab_size"),
            context=context,
            layers=size("num_hidden_layers"),
            width=width,
            feed_forward_width=size("intermediate_size", ungated_width),
            heads=heads,
            kv_heads=size("num_key_value_heads", heads),
            head_width=head_width,
            norm_eps=settings.number(self._spelled("rms_norm_eps"), 1e-6),
            rope=self.rope_from_json(settings, head_width, context),
            tied=settings.flag("tie_word_embeddings", False),
            design=self.design,
        )

    def from_gguf(self, settings: Settings, tensors: Tensors) -> Config:
        """Extend this to read the family's own keys. Any that stays unread is refused."""
        width, heads = settings.size("embedding_length"), settings.size("attention.head_count")
        head_width = settings.size("attention.key_length", width // heads)
        context, is_rms = settings.size("context_length"), self.design.norm == "rms"
        return Config(
            family=self.name,
            vocabulary=tensors.shape("token_embd.weight")[0],
            context=context,
            layers=settings.size("block_count"),
            width=width,
            feed_forward_width=settings.size("feed_forward_length"),
            heads=heads,
            kv_heads=settings.size("attention.head_count_kv", heads),
            head_width=head_width,
            norm_eps=settings.number(f"attention.layer_norm_{'rms_' * is_rms}epsilon"),
            rope=self.rope_from_gguf(settings, tensors, head_width, context),
            tied="output.weight" not in tensors,
            design=self.design,
            biases=frozenset(
                name for name in ATTENTION | FEED_FORWARD if f"blk.0.{name}.bias" in tensors
            ),
        )

    def rope_from_json(self, settings: Settings, head_width: int, context: int) -> Rope | None:
        # transformers 5 renamed `rope_scaling`, and moved the other settings of rope into it.
        # Model cards still say to add the old name, which must not lose those.
        section = settings.section("rope_parameters")
        if settings.get("rope_scaling"):
            moved = {key: section.get(key) for key in ("rope_theta", "partial_rotary_factor")}
            kept = {key: value for key, value in moved.items() if value is not None}
            section = settings.section("rope_scaling").with_defaults(kept)
        key = "partial_rotary_factor"
        for place in () if self.partial_rope else (settings, section):
            place.require(key, 1)
        if (share := section.number(key, settings.optional_number(key) or 1)) > 1:
            raise kp.FormatError(f"{settings.path}: {key} is above 1")
        base = (section if "rope_theta" in section else settings).number("rope_theta", 10_000)
        plain = Rope(int(head_width * share), base, self.interleaved_in_folder)
        return scaled_by_json(plain, section, settings, context)

    def rope_from_gguf(
        self, settings: Settings, tensors: Tensors, head_width: int, context: int
    ) -> Rope | None:
        if not self.partial_rope:
            settings.require("rope.dimension_count", head_width)
        width = settings.size("rope.dimension_count", head_width)
        plain = Rope(width, settings.number("rope.freq_base", 10_000), self.interleaved_in_gguf)
        return scaled_by_gguf(plain, settings, tensors, context)

    def _spelled(self, key: str) -> str:
        return self.spellings.get(key, key)
