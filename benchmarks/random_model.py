"""Writes a Q4_0 GGUF file with random weights and no tokenizer, for timing.

python benchmarks/random_model.py qwen3 qwen3-1B.gguf

Each shape has about a billion weights, but for llama-7b, which is that of Llama 2 7B.
"""

import math
from dataclasses import dataclass, field, replace

import click
import gguf
import numpy as np

CONTEXT = 8192
BLOCK = np.dtype([("scale", np.float16), ("nibbles", np.uint8, 16)])


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_width: int
    vocabulary: int
    tied: bool = False
    #: The tensors of a layer besides attn_norm, attn_output and ffn_norm; a + adds a bias.
    parts: str = "attn_q attn_k attn_v ffn_gate ffn_up ffn_down"
    keys: dict = field(default_factory=dict)

    def metadata(self):
        eps = "layer_norm_epsilon" if self.architecture == "gpt2" else "layer_norm_rms_epsilon"
        return {
            "context_length": CONTEXT,
            "block_count": self.layers,
            "embedding_length": self.width,
            "feed_forward_length": self.inner,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_width,
            "attention.value_length": self.head_width,
            f"attention.{eps}": 1e-5,
            "vocab_size": self.vocabulary,
        } | self.keys

    def tensors(self):
        """The shape of each, by name."""
        width, inner, experts = self.width, self.inner, self.keys.get("expert_count")
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        is_gpt2, gated_apart = self.architecture == "gpt2", "ffn_gate" in self.parts
        shapes = {
            "token_embd": (self.vocabulary, width),
            "output": (self.vocabulary, width),
            "position_embd": (CONTEXT, width),
            "attn_q": (queries, width),
            "attn_k": (keys, width),
            "attn_v": (keys, width),
            "attn_qkv": (queries + 2 * keys, width),
            "attn_q_norm": (self.head_width,),
            "attn_k_norm": (self.head_width,),
            "attn_output": (width, queries),
            "ffn_gate": (inner, width),
            "ffn_up": (inner if is_gpt2 or gated_apart else 2 * inner, width),
            "ffn_down": (width, inner),
            "ffn_gate_inp": (experts, width),
            "ffn_gate_exps": (experts, inner, width),
            "ffn_up_exps": (experts, inner, width),
            "ffn_down_exps": (experts, width, inner),
        }
        plus = "+" * is_gpt2
        layer = [f"attn_norm{plus}", f"attn_output{plus}", f"ffn_norm{plus}", *self.parts.split()]
        names = ["token_embd", f"output_norm{plus}"]
        names += ["output"] * (not self.tied) + ["position_embd"] * is_gpt2
        names += [f"blk.{index}.{part}" for index in range(self.layers) for part in layer]
        for name in names:
            stem = name.removesuffix("+")
            yield f"{stem}.weight", (shape := shapes.get(stem.split(".")[-1], (width,)))
            if stem != name:
                yield f"{stem}.bias", shape[:1]


GATED, FUSED = "ffn_gate ffn_up ffn_down", "ffn_up ffn_down"
PLAIN, BIASED = "attn_q attn_k attn_v", "attn_q+ attn_k+ attn_v+"
NORMED, POST_NORMS = f"{PLAIN} attn_q_norm attn_k_norm", "post_attention_norm post_ffw_norm"
EXPERTS = "ffn_gate_inp ffn_gate_exps ffn_up_exps ffn_down_exps"
HALF_ROPE = {"rope.dimension_count": 64}
GLM = Shape("chatglm", 28, 1536, 5120, 12, 2, 128, 65_024, False, f"attn_qkv+ {FUSED}", HALF_ROPE)

SHAPES = {
    "llama": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128_256, True),
    "llama-7b": Shape("llama", 32, 4096, 11_008, 32, 32, 128, 32_000),
    "smollm3": Shape("smollm3", 12, 2048, 8192, 16, 4, 128, 128_256, True),
    "baichuan": Shape("baichuan", 32, 1536, 4096, 12, 12, 128, 64_000),
    "baichuan-alibi": Shape("baichuan", 40, 1280, 3584, 10, 10, 128, 64_000),
    "chatglm": GLM,
    "glm4": replace(GLM, architecture="glm4", parts=f"{BIASED} {FUSED} {POST_NORMS}"),
    "qwen2": Shape("qwen2", 17, 1536, 8960, 12, 2, 128, 151_936, True, f"{BIASED} {GATED}"),
    "qwen3": Shape("qwen3", 14, 2048, 6144, 16, 8, 128, 151_936, True, f"{NORMED} {GATED}"),
    "qwen3moe": Shape(
        *("qwen3moe", 16, 1024, 512, 16, 4, 128, 151_936, True, f"{NORMED} {EXPERTS}"),
        keys={"expert_count": 32, "expert_used_count": 8, "expert_feed_forward_length": 512},
    ),
    "gemma3": Shape(
        *("gemma3", 26, 1152, 6912, 4, 1, 256, 262_144, True, f"{NORMED} {GATED} {POST_NORMS}"),
        keys={"attention.sliding_window": 512},
    ),
    "phi3": Shape("phi3", 18, 2048, 5632, 16, 16, 128, 32_064, False, f"attn_qkv {FUSED}"),
    "gpt2": Shape("gpt2", 32, 1536, 6144, 24, 24, 64, 50_257, True, "attn_qkv+ ffn_up+ ffn_down+"),
}


def random_blocks(rng, count):
    blocks = np.frombuffer(bytearray(rng.bytes(count * BLOCK.itemsize)), BLOCK)
    blocks["scale"] = rng.choice(np.float16([-0.004, 0.004]), count)  # so that the mean is 0
    return blocks


def write(shape, path):
    rng, tensors = np.random.default_rng(0), dict(shape.tensors())
    blocks = random_blocks(rng, max(map(math.prod, tensors.values())) // 32)
    writer = gguf.GGUFWriter(path, shape.architecture)
    writer.add_tokenizer_model("no_vocab")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    for key, value in shape.metadata().items():
        add = writer.add_uint32 if isinstance(value, int) else writer.add_float32
        add(f"{shape.architecture}.{key}", value)
    for name, sizes in tensors.items():
        if len(sizes) == 1 or "gate_inp" in name or "position" in name:
            is_scale = name.endswith("norm.weight")
            writer.add_tensor(name, is_scale + rng.standard_normal(sizes, np.float32) / 50)
            continue
        count = math.prod(sizes) // 32
        data = blocks[rng.integers(len(blocks) - count + 1) :][:count].view(np.uint8)
        writer.add_tensor(
            name, data.reshape(*sizes[:-1], -1), raw_dtype=gguf.GGMLQuantizationType.Q4_0
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@click.command(help=__doc__)
@click.argument("shape", type=click.Choice(list(SHAPES)))
@click.argument("file", type=click.Path(dir_okay=False))
def main(shape, file):
    write(SHAPES[shape], file)
    weights = sum(math.prod(sizes) for _, sizes in SHAPES[shape].tensors())
    print(f"{file}: {weights / 1e9:.2f} billion weights")


if __name__ == "__main__":
    main()
