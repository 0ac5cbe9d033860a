"""Tiny llama models with random weights, written as a safetensors folder or as a GGUF file.

tiny = Tiny(tied=True)
Model.load(tiny.write_gguf(tmp_path / "tiny.gguf")).logits(ids)    # close to tiny.logits(ids)
"""

import json
import re
from dataclasses import dataclass
from functools import cache, cached_property

import gguf
import numpy as np
import safetensors.numpy
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

BOS, EOS, END_OF_TURN = 0, 1, 2
SPECIAL_TOKENS = ["<s>", "</s>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def nmse(actual, expected):
    return np.sum((actual - expected) ** 2) / np.sum(expected**2)


@cache
def byte_level_tokenizer():
    """300 tokens, cut as SmolLM's are."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "the user and the assistant said hello    to the world in 2024, and then it's   over\n\n"
    tokenizer.train_from_iterator([text], trainer)
    return tokenizer


@dataclass(frozen=True)
class Tiny:
    vocabulary: int = 320
    context: int = 2048
    layers: int = 2
    width: int = 64
    feed_forward_width: int = 96
    heads: int = 4
    kv_heads: int = 2
    head_width: int = 16
    eps: float = 1e-2  # large, so that a wrong one shows
    rope_base: float = 500.0
    rope_scaling: dict | None = None
    tied: bool = False
    template: str | None = TEMPLATE
    seed: int = 0

    @cached_property
    def weights(self):
        """float32 arrays under transformers' names."""
        width, inner = self.width, self.feed_forward_width
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        layer = {
            "input_layernorm": (width,),
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, queries),
            "post_attention_layernorm": (width,),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
        }
        shapes = {"model.embed_tokens": (self.vocabulary, width), "model.norm": (width,)}
        for index in range(self.layers):
            shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
        if not self.tied:
            shapes["lm_head"] = (self.vocabulary, width)

        rng = np.random.default_rng(self.seed)

        def draw(shape):
            if len(shape) == 1:
                return rng.uniform(0.5, 1.5, shape)
            return rng.normal(0, shape[1] ** -0.5, shape)

        return {f"{name}.weight": draw(shape).astype(np.float32) for name, shape in shapes.items()}

    @property
    def config(self):
        return {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": self.vocabulary,
            "max_position_embeddings": self.context,
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "intermediate_size": self.feed_forward_width,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_width,
            "rms_norm_eps": self.eps,
            "rope_theta": self.rope_base,
            "rope_scaling": self.rope_scaling,
            "tie_word_embeddings": self.tied,
            "bos_token_id": BOS,
            "eos_token_id": EOS,
        }

    def write_folder(self, folder, dtype=np.float32, shards=1, config=None, tensors=None):
        """`config` and `tensors` add or replace entries; a tensor of None is left out."""
        folder.mkdir(parents=True, exist_ok=True)
        weights = {name: array.astype(dtype) for name, array in self.weights.items()}
        weights = _without_none(weights | (tensors or {}))
        files = [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
        files = files if shards > 1 else ["model.safetensors"]
        homes = {name: files[index % shards] for index, name in enumerate(weights)}
        for file in files:
            part = {name: array for name, array in weights.items() if homes[name] == file}
            safetensors.numpy.save_file(part, folder / file)

        documents = {
            "config": self.config | (config or {}),
            "generation_config": {"eos_token_id": [EOS, END_OF_TURN]},
            "tokenizer_config": {
                "bos_token": "<s>",
                "eos_token": {"content": "</s>"},
                "chat_template": self.template,
            },
        }
        if shards > 1:
            documents["model.safetensors.index"] = {"weight_map": homes}
        for name, document in documents.items():
            (folder / f"{name}.json").write_text(json.dumps(document, indent=2))
        byte_level_tokenizer().save(str(folder / "tokenizer.json"))
        return folder

    def write_gguf(self, path, format="f32", metadata=None, tensors=None, **writer_options):
        """`metadata` and `tensors` add or replace entries; one of None is left out."""
        entries = _without_none(self._gguf_metadata() | (metadata or {}))
        writer = gguf.GGUFWriter(path, entries.pop("general.architecture"), **writer_options)
        for key, value in entries.items():
            if key == "general.alignment" and value.bit_count() == 1:
                writer.add_custom_alignment(value)
            elif type(value) is int:
                writer.add_uint32(key, value)
            else:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

        kind = gguf.GGMLQuantizationType[format.upper()]
        for name, array in _without_none(self._gguf_tensors() | (tensors or {})).items():
            if array.ndim > 1 and format != "f32" and not re.search("_inp|position_", name):
                writer.add_tensor(name, gguf.quantize(array, kind), raw_dtype=kind)
            else:
                writer.add_tensor(name, array.copy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def logits(self, ids, convert=lambda matrix: matrix):
        """The float64 reference, over the matrices as `convert` leaves them."""
        w = {
            name.removeprefix("model.").removesuffix(".weight"): np.float64(
                convert(array) if array.ndim == 2 else array
            )
            for name, array in self.weights.items()
        }
        turns = np.exp(1j * np.outer(range(len(ids)), self._frequencies() / self._slowdown()))

        def norm(x, name):
            return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + self.eps) * w[name]

        def heads(x, name):
            x = (x @ w[name].T).reshape(len(ids), -1, self.head_width).swapaxes(0, 1)
            return x.repeat(self.heads // len(x), 0)

        def rotated(x):
            real, imaginary = np.split(x, 2, -1)
            return (real + 1j * imaginary) * turns

        x = w["embed_tokens"][ids]
        for layer in (f"layers.{index}" for index in range(self.layers)):
            h = norm(x, f"{layer}.input_layernorm")
            q, k, v = (heads(h, f"{layer}.self_attn.{name}_proj") for name in "qkv")
            odds = np.tril(np.exp((rotated(q) @ rotated(k).conj().mT).real / self.head_width**0.5))
            mixed = np.hstack(odds / odds.sum(-1, keepdims=True) @ v)
            x = x + mixed @ w[f"{layer}.self_attn.o_proj"].T
            h = norm(x, f"{layer}.post_attention_layernorm")
            gate, up = (h @ w[f"{layer}.mlp.{name}_proj"].T for name in ("gate", "up"))
            x = x + gate / (1 + np.exp(-gate)) * up @ w[f"{layer}.mlp.down_proj"].T
        return norm(x, "norm") @ w.get("lm_head", w["embed_tokens"]).T

    def _frequencies(self):
        return 1 / self.rope_base ** (np.arange(0, self.head_width, 2) / self.head_width)

    def _slowdown(self):
        scaling = self.rope_scaling or {"factor": 1.0}
        if scaling.get("rope_type") != "llama3":
            return scaling["factor"]
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        waves = scaling["original_max_position_embeddings"] * self._frequencies() / (2 * np.pi)
        kept = np.clip((waves - low) / (high - low), 0, 1)
        return 1 / (kept + (1 - kept) / scaling["factor"])

    def _gguf_tensors(self):
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self.layers)
        tensors = {}
        for name, array in self.weights.items():
            if name.endswith(("q_proj.weight", "k_proj.weight")):  # halves become neighbours
                halves = array.reshape(-1, 2, self.head_width // 2, self.width)
                array = halves.swapaxes(1, 2).reshape(array.shape)
            tensors[names.get_name(name, try_suffixes=[".weight"])] = array
        if np.ndim(slowdown := self._slowdown()):
            tensors["rope_freqs.weight"] = slowdown.astype(np.float32)
        return tensors

    def _gguf_metadata(self):
        bpe = json.loads(byte_level_tokenizer().to_str())["model"]
        tokens = sorted(bpe["vocab"], key=bpe["vocab"].get)
        linear = (self.rope_scaling or {}).get("rope_type") == "linear"
        return {
            "general.architecture": "llama",
            "llama.context_length": self.context,
            "llama.block_count": self.layers,
            "llama.embedding_length": self.width,
            "llama.feed_forward_length": self.feed_forward_width,
            "llama.attention.head_count": self.heads,
            "llama.attention.head_count_kv": self.kv_heads,
            "llama.attention.key_length": self.head_width,
            "llama.attention.value_length": self.head_width,
            "llama.attention.layer_norm_rms_epsilon": self.eps,
            "llama.rope.dimension_count": self.head_width,
            "llama.rope.freq_base": self.rope_base,
            "llama.rope.scaling.type": "linear" if linear else None,
            "llama.rope.scaling.factor": self._slowdown() if linear else None,
            "llama.vocab_size": self.vocabulary,
            "tokenizer.chat_template": self.template,
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "smollm",
            "tokenizer.ggml.tokens": tokens,
            "tokenizer.ggml.token_type": [3 if token in SPECIAL_TOKENS else 1 for token in tokens],
            "tokenizer.ggml.merges": [" ".join(pair) for pair in bpe["merges"]],
            "tokenizer.ggml.bos_token_id": BOS,
            "tokenizer.ggml.eos_token_id": EOS,
            "tokenizer.ggml.add_bos_token": True,
        }


def _without_none(entries):
    return {key: value for key, value in entries.items() if value is not None}


#: Models that differ in each way that changes the arithmetic.
VARIANTS = {
    "grouped heads": Tiny(),
    "tied": Tiny(tied=True),
    "ungrouped heads": Tiny(kv_heads=4),
    "one kv head, wide": Tiny(kv_heads=1, head_width=32),
    "linear rope": Tiny(rope_scaling=LINEAR),
    "llama3 rope": Tiny(rope_scaling=LLAMA3),
}
