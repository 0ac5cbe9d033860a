"""Writes a Q4_0 GGUF file with Llama 2 7B's shape, random weights and no tokenizer, for timing.

python benchmarks/random_model.py 7B-Q4_0.gguf
"""

import sys
from functools import cache

import gguf
import numpy as np

import kernport as kp

WIDTH, HIDDEN, LAYERS, HEADS, VOCABULARY = 4096, 11008, 32, 32, 32000


@cache
def matrix(rows, columns):
    values = np.random.default_rng(0).standard_normal((rows, columns), np.float32) / 50
    return kp.quantize(values, "q4_0").data


shapes = {"token_embd": (VOCABULARY, WIDTH), "output": (VOCABULARY, WIDTH), "output_norm": (WIDTH,)}
for layer in range(LAYERS):
    shapes |= {f"blk.{layer}.attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
    shapes |= {f"blk.{layer}.ffn_{name}": (HIDDEN, WIDTH) for name in ("gate", "up")}
    shapes |= {f"blk.{layer}.{name}_norm": (WIDTH,) for name in ("attn", "ffn")}
    shapes[f"blk.{layer}.ffn_down"] = WIDTH, HIDDEN

writer = gguf.GGUFWriter(sys.argv[1], "llama")
writer.add_context_length(4096)
writer.add_embedding_length(WIDTH)
writer.add_feed_forward_length(HIDDEN)
writer.add_block_count(LAYERS)
writer.add_head_count(HEADS)
writer.add_layer_norm_rms_eps(1e-5)
writer.add_vocab_size(VOCABULARY)
writer.add_tokenizer_model("no_vocab")
for name, shape in shapes.items():
    if len(shape) == 1:
        writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
    else:
        writer.add_tensor(
            f"{name}.weight", matrix(*shape), raw_dtype=gguf.GGMLQuantizationType.Q4_0
        )
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
