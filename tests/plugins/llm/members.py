"""A tiny member of each family, with every weight random, as its publisher would save it.

The tensors get their GGUF names from the gguf package, and not from kernport.
"""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property

import gguf
import numpy as np

from tests.plugins.llm.tiny import LINEAR, LLAMA3, Tiny

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
SHORT_FACTORS, LONG_FACTORS = np.linspace(1, 1.5, 6).tolist(), np.linspace(1.2, 9, 6).tolist()
LONGROPE = {"type": "longrope", "short_factor": SHORT_FACTORS, "long_factor": LONG_FACTORS}
EXPERTS, EXPERT_WIDTH = 6, 32

_QKV = "q_proj", "k_proj", "v_proj"
_CHATGLM_NAMES = {
    "model.embed_tokens": "transformer.embedding.word_embeddings",
    "model.layers": "transformer.encoder.layers",
    "model.norm": "transformer.encoder.final_layernorm",
    "lm_head": "transformer.output_layer",
    "self_attn.qkv_proj": "self_attention.query_key_value",
    "self_attn.o_proj": "self_attention.dense",
    "gate_up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
}
_GPT2_NAMES = {
    "model.embed_tokens": "transformer.wte",
    "model.positions": "transformer.wpe",
    "model.layers": "transformer.h",
    "model.norm": "transformer.ln_f",
    "input_layernorm": "ln_1",
    "self_attn.qkv_proj": "attn.c_attn",
    "self_attn.o_proj": "attn.c_proj",
    "post_attention_layernorm": "ln_2",
    "up_proj": "c_fc",
    "down_proj": "c_proj",
}


@dataclass(frozen=True)
class Member(Tiny):
    """`weights` are those of `plain_weights`, fused and renamed as the family has them."""

    model_type: str = "llama"
    class_name: str = "LlamaForCausalLM"
    architecture: str = "llama"
    settings: dict = field(default_factory=dict)  # for config.json; `...` leaves one out
    keys: dict = field(default_factory=dict)  # for GGUF, under the architecture
    extra_tensors: dict = field(default_factory=dict)  # for GGUF

    biased: str = "^$"  # a pattern for the tensors that have a bias
    norms: tuple = ()  # more in each layer
    feed_forward: str = "gated"  # or "fused", "ungated" or "experts"
    fused_qkv: str | None = None
    names: dict = field(default_factory=dict)

    @cached_property
    def plain_weights(self):
        rng = np.random.default_rng(self.seed + 1)
        weights = dict(Tiny.weights.func(self))

        def add(name, *shape):
            values = rng.normal(0, shape[-1] ** -0.5, shape) + (len(shape) == 1)
            weights[f"{name}.weight"] = values.astype(np.float32)

        for layer in (f"model.layers.{index}" for index in range(self.layers)):
            for name in self.norms:
                add(f"{layer}.{name}", self.head_width if "self_attn." in name else self.width)
            if self.feed_forward == "fused":
                add(f"{layer}.mlp.gate_up_proj", 2 * self.feed_forward_width, self.width)
            if self.feed_forward == "experts":
                add(f"{layer}.mlp.gate", EXPERTS, self.width)
                for expert in (f"{layer}.mlp.experts.{each}" for each in range(EXPERTS)):
                    add(f"{expert}.gate_proj", EXPERT_WIDTH, self.width)
                    add(f"{expert}.up_proj", EXPERT_WIDTH, self.width)
                    add(f"{expert}.down_proj", self.width, EXPERT_WIDTH)
            lacking = {"gated": 0, "ungated": 1, "fused": 2, "experts": 3}[self.feed_forward]
            for name in ("gate", "up", "down")[:lacking]:
                del weights[f"{layer}.mlp.{name}_proj.weight"]
        if self.architecture == "gemma3":  # It stores what a norm's weights have over 1.
            weights |= {name: array - 1 for name, array in weights.items() if "norm" in name}
        if self.model_type == "gpt2":
            add("model.positions", self.context, self.width)
        for name in [name for name in weights if re.search(self.biased, name)]:
            bias = rng.normal(0, 0.3, len(weights[name])).astype(np.float32)
            weights[name.replace(".weight", ".bias")] = bias
        return weights

    @cached_property
    def weights(self):
        weights = {}
        for name, array in self._fused(self.fused_qkv).items():
            if self.model_type == "gpt2" and "proj" in name:
                array = array.T.copy()
            weights[self._renamed(name)] = array
        return weights

    @property
    def config(self):
        names = {"model_type": self.model_type, "architectures": [self.class_name]}
        config = super().config | names | {"pad_token_id": None} | self.settings
        return {key: value for key, value in config.items() if value is not ...}

    def as_family(self, other):
        """The same arithmetic and weights, saved as another family would save them."""
        fields = "model_type", "class_name", "settings", "fused_qkv", "names"
        return replace(self, **{name: getattr(other, name) for name in fields})

    def _fused(self, fused):
        weights = dict(self.plain_weights)
        for name in [name for name in weights if fused and "q_proj" in name]:
            parts = [weights.pop(name.replace("q_proj", part)) for part in _QKV]
            weights[name.replace("q_proj", fused)] = np.concatenate(parts)
        return weights

    def _renamed(self, name):
        for old, new in self.names.items():
            name = name.replace(old, new)
        return name

    def _gguf_tensors(self):
        arch = {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}[self.architecture]
        names, tensors = gguf.get_tensor_name_map(arch, self.layers), {}
        weights = self._fused(None if self.architecture == "baichuan" else self.fused_qkv)
        for name, array in weights.items():
            if ".experts." in name:
                array = np.stack(
                    [weights[re.sub(r"experts.\d", f"experts.{i}", name)] for i in range(EXPERTS)]
                )
                name = re.sub(r"experts.\d", "experts", name)
            if self.architecture in ("llama", "smollm3", "baichuan") and re.search("[qk]_p", name):
                halves = array.reshape(-1, 2, self.head_width // 2, *array.shape[1:])
                array = halves.swapaxes(1, 2).reshape(array.shape)
            if self.architecture == "gemma3" and "norm" in name:
                array = array + 1
            name = self._renamed(name)
            name = name.removeprefix("transformer.") if self.model_type == "chatglm" else name
            tensors[names.get_name(name, try_suffixes=[".weight", ".bias"])] = array
        return tensors | {name: np.float32(values) for name, values in self.extra_tensors.items()}

    def _gguf_metadata(self):
        own = {
            key.removeprefix("llama."): value
            for key, value in super()._gguf_metadata().items()
            if key.startswith("llama.")
        }
        return {
            "general.architecture": self.architecture,
            "tokenizer.ggml.model": "no_vocab",
            **{f"{self.architecture}.{key}": value for key, value in (own | self.keys).items()},
        }


def _family(model_type, class_name, architecture=None, **fields):
    names = model_type, f"{class_name}ForCausalLM", architecture or model_type
    return Member(
        **dict(zip(("model_type", "class_name", "architecture"), names, strict=True)), **fields
    )


def _with(member, settings=None, keys=None, **fields):
    settings, keys = member.settings | (settings or {}), member.keys | (keys or {})
    return replace(member, settings=settings, keys=keys, **fields)


_HEAD_NORMS = "self_attn.q_norm", "self_attn.k_norm"
_YARN_KEYS = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 64,
}

llama = Member()
mistral = _family("mistral", "Mistral", "llama", settings={"sliding_window": None})
qwen2 = _family(
    "qwen2",
    "Qwen2",
    biased="[qkv]_proj",
    # Real files have both, and neither has any effect.
    settings={"sliding_window": 8},
    keys={"use_parallel_residual": True},
)
qwen3 = _family("qwen3", "Qwen3", norms=_HEAD_NORMS, head_width=32)
qwen3moe = _family(
    "qwen3_moe",
    "Qwen3Moe",
    "qwen3moe",
    norms=_HEAD_NORMS,
    feed_forward="experts",
    settings={
        "num_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": EXPERT_WIDTH,
        "norm_topk_prob": True,
    },
    keys={
        "expert_count": EXPERTS,
        "expert_used_count": 2,
        "expert_feed_forward_length": EXPERT_WIDTH,
    },
)
gemma3 = _family(
    "gemma3_text",
    "Gemma3",
    "gemma3",
    layers=7,
    head_width=32,
    tied=True,
    rope_scaling=LINEAR,
    norms=(*_HEAD_NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm"),
    settings={"sliding_window": 8, "query_pre_attn_scalar": 32, "rope_local_base_freq": 10_000.0},
    keys={"attention.sliding_window": 8},
)
phi3 = _family(
    "phi3",
    "Phi3",
    feed_forward="fused",
    fused_qkv="qkv_proj",
    settings={"original_max_position_embeddings": 2048},
    keys={"attention.sliding_window": 0},
)
glm = _family(
    "glm",
    "Glm",
    "chatglm",
    biased="[qkv]_proj",
    feed_forward="fused",
    eps=1e-5,  # Converters do not read this family's.
    rope_base=10_000.0,
    keys={"rope.dimension_count": 8},
)
glm4 = _with(
    glm,
    model_type="glm4",
    class_name="Glm4ForCausalLM",
    architecture="glm4",
    eps=1e-2,
    norms=("post_self_attn_layernorm", "post_mlp_layernorm"),
)
chatglm = _with(
    glm,
    dict.fromkeys(Tiny().config.keys() - {"model_type", "architectures", "eos_token_id"}, ...)
    | {
        "add_qkv_bias": True,
        "auto_map": {"AutoModelForCausalLM": "modeling_chatglm.ChatGLMForConditionalGeneration"},
        "ffn_hidden_size": 96,
        "hidden_size": 64,
        "kv_channels": 16,
        "layernorm_epsilon": 1e-2,
        "multi_query_attention": True,
        "multi_query_group_num": 2,
        "num_attention_heads": 4,
        "num_layers": 2,
        "padded_vocab_size": 320,
        "rope_ratio": 50,
        "_name_or_path": "THUDM/chatglm3-6b-32k",
        "seq_length": 2048,
    },
    model_type="chatglm",
    class_name="ChatGLMModel",
    eps=1e-2,
    rope_base=500_000.0,
    fused_qkv="qkv_proj",
    names=_CHATGLM_NAMES,
)
baichuan = _family(
    "baichuan",
    "Baichuan",
    layers=32,
    kv_heads=4,
    rope_base=10_000.0,
    fused_qkv="W_pack",
    settings={
        "auto_map": {"AutoModelForCausalLM": "modeling_baichuan.BaichuanForCausalLM"},
        **dict.fromkeys(["head_dim", "num_key_value_heads", "rope_theta", "rope_scaling"], ...),
    },
)
gpt2 = _family(
    "gpt2",
    "GPT2",
    context=320,
    kv_heads=4,
    feed_forward_width=256,
    tied=True,
    biased="proj|norm",
    feed_forward="ungated",
    fused_qkv="qkv_proj",
    names=_GPT2_NAMES,
    settings=dict.fromkeys(Tiny().config.keys() - {"model_type", "architectures"}, ...)
    | {"vocab_size": 320, "n_ctx": 320, "n_positions": 320, "n_embd": 64, "n_layer": 2, "n_head": 4}
    | {"layer_norm_epsilon": 1e-2, "bos_token_id": 0, "eos_token_id": 1},
    keys={
        "attention.layer_norm_epsilon": 1e-2,
        **dict.fromkeys(["attention.layer_norm_rms_epsilon", "rope.dimension_count"]),
        "rope.freq_base": None,
    },
)
gpt2 = replace(gpt2, class_name="GPT2LMHeadModel")

#: One of each family.
FAMILIES = {
    "llama": llama,
    "mistral": mistral,
    "smollm3": _family("smollm3", "SmolLM3", layers=5),
    "baichuan 7B": baichuan,
    # 6 heads, as the real one's 40 are no power of two either
    "baichuan 13B": _with(
        baichuan,
        {"max_position_embeddings": ..., "model_max_length": 2048},
        layers=40,
        width=96,
        heads=6,
        kv_heads=6,
    ),
    "chatglm": chatglm,
    "glm": glm,
    "glm4": glm4,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3moe": qwen3moe,
    "gemma3": gemma3,
    "phi3": phi3,
    "gpt2": gpt2,
}

longrope = _with(
    phi3,
    {"original_max_position_embeddings": 32, "partial_rotary_factor": 0.75},
    {
        "rope.dimension_count": 12,
        "rope.scaling.original_context_length": 32,
        "rope.scaling.attn_factor": float(np.sqrt(1 + np.log(2048 / 32) / np.log(32))),
    },
    rope_scaling=LONGROPE,
    extra_tensors={
        "rope_factors_short.weight": SHORT_FACTORS,
        "rope_factors_long.weight": LONG_FACTORS,
    },
)

#: Settings that both kinds of file can hold, and both peers implement.
OPTIONS = {
    "llama with biases": _with(llama, {"attention_bias": True, "mlp_bias": True}, biased="proj"),
    "llama3 rope": _with(
        llama,
        rope_scaling=LLAMA3,
        extra_tensors={"rope_freqs.weight": Tiny(rope_scaling=LLAMA3)._slowdown()},
    ),
    "yarn": _with(qwen3, keys=_YARN_KEYS, rope_scaling=YARN),
    "longrope": longrope,
    "gemma3 capped, untied": _with(
        gemma3,
        {"final_logit_softcapping": 2.0, "rope_local_base_freq": 50.0},
        {"final_logit_softcapping": 2.0, "rope.freq_base_swa": 50.0},
        tied=False,
    ),
    "gemma3 27B": _with(gemma3, {"query_pre_attn_scalar": 16}, layers=62),
}

#: A window of 8, in each way that a family can ask for one.
WINDOWS = {
    "mistral": _with(mistral, {"sliding_window": 8}),
    "qwen2": _with(qwen2, {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": _with(
        qwen3,
        {
            "use_sliding_window": True,
            "sliding_window": 8,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
    "qwen3moe": _with(qwen3moe, {"use_sliding_window": True, "sliding_window": 8}),
    "phi3": _with(phi3, {"sliding_window": 8}, {"attention.sliding_window": 8}),
    "gemma3": _with(
        gemma3,
        {"sliding_window_pattern": 2},
        {"attention.sliding_window_pattern": 2},
        layers=3,
    ),
}

#: Settings that only config.json holds.
FOLDER_OPTIONS = {
    "shares that do not add up": _with(qwen3moe, {"norm_topk_prob": False}),
    "yarn in detail": _with(
        qwen2, rope_scaling=YARN | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False}
    ),
    "yarn's own magnitude": _with(qwen2, rope_scaling=YARN | {"attention_factor": 1.5}),
    "yarn's mscale": _with(qwen2, rope_scaling=YARN | {"mscale": 3.0, "mscale_all_dim": 0.5}),
    "qwen3 with biases": _with(qwen3, {"attention_bias": True}, biased="[qkvo]_proj"),
    "glm without biases": _with(glm, {"attention_bias": False}, biased="^$"),
}
