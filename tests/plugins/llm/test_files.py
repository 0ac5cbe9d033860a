"""Missing, damaged and unsupported models get an error that names the cause."""

import json
import struct

import gguf
import numpy as np
import pytest

import kernport as kp
from kernport_llm import Model
from kernport_llm.files.gguf import read_gguf
from tests.plugins.llm.tiny import Tiny, nmse

BIAS = np.ones(64, np.float32)


def test_the_reader_agrees_with_the_gguf_package(tmp_path):
    extras = {"nested": [[1, 2], [3]], "text": "naïve", "flag": True}
    path = Tiny().write_gguf(tmp_path / "a.gguf", "q4_0", metadata=extras)
    ours, theirs = read_gguf(path), gguf.GGUFReader(path)
    assert {key: ours.metadata.get(key) for key in extras} == extras
    for key in set(ours.metadata) - {"nested"}:
        assert ours.metadata.get(key) == theirs.fields[key].contents()
    assert {t.name: (t.format, t.shape, bytes(t.data)) for t in ours.tensors.values()} == {
        t.name: (t.tensor_type.name.lower(), tuple(t.shape[::-1]), t.data.tobytes())
        for t in theirs.tensors
    }


def test_a_gguf_file_cut_anywhere(tiny_gguf, tmp_path):
    data, sections = tiny_gguf.read_bytes(), set()
    for size in [*range(4, 40), *range(40, 9000, 53), len(data) - 1]:
        # The last error still maps its file, which Windows would therefore not let us replace.
        (path := tmp_path / f"{size}.gguf").write_bytes(data[:size])
        with pytest.raises(kp.FormatError, match="cut short") as caught:
            Model.load(path)
        sections.add(str(caught.value).split("inside its ")[1].split()[0])
    assert sections == {"header", "metadata", "table", "tensor"}


@pytest.mark.parametrize(
    ("after", "skip", "patch", "message"),
    [
        (b"GGUF", 0, struct.pack("<I", 1), "version 1"),
        (b"GGUF", 4, struct.pack("<Q", 2**63), "inside its table"),
        (b"GGUF", 12, struct.pack("<Q", 2**63), "inside its metadata"),
        (b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 2**60), "inside its metadata"),
        (b"tokenizer.ggml.tokens", 16, struct.pack("<Q", 2**64 - 1), "inside its metadata"),
        (b"llama.block_count", 0, struct.pack("<I", 99), "unknown type 99"),
        (b"llama.block_count", 4, struct.pack("<I", 2**32 - 1), "blk.2.attn_norm.weight is miss"),
        (b"token_embd.weight", 0, struct.pack("<I", 9), "9 dimensions"),
        (b"token_embd.weight", 4, struct.pack("<Q", 0), "dimension of zero"),
        (b"token_embd.weight", 4, struct.pack("<Q", 2**62), "inside its tensor"),
        (b"token_embd.weight", 20, struct.pack("<I", 999), "ggml type 999"),
        (b"token_embd.weight", 20, struct.pack("<I", 24), "ggml type 24"),  # plain int8
        (b"token_embd.weight", 20, struct.pack("<I", 12), "q4_k blocks"),
        (b"token_embd.weight", 24, struct.pack("<Q", 1), "misaligned"),
        (b"token_embd.weight", 24, struct.pack("<Q", 32), "overlaps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_gguf_header(tiny_gguf, tmp_path, after, skip, patch, message):
    data = bytearray(tiny_gguf.read_bytes())
    at = data.index(after) + len(after) + skip
    data[at : at + len(patch)] = patch
    (path := tmp_path / "bad.gguf").write_bytes(data)
    with pytest.raises(kp.KernportError, match=message):
        Model.load(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"endianess": gguf.GGUFEndian.BIG}, "byte order"),
        ({"tensors": {"blk.1.attn_q.bias": BIAS}}, "blk.1.attn_q.bias is not supported"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "blk.1.ffn_up.weight is missing"),
        ({"tensors": {"output_norm.weight": BIAS[:32]}}, r"shape \(32,\)"),
        ({"tensors": {"rope_freqs.weight": 0 * BIAS[:8]}}, "rope_freqs"),
        ({"metadata": {"general.architecture": "mamba"}}, "family 'mamba'"),
        ({"metadata": {"llama.block_count": 1}}, "blk.1"),
        ({"metadata": {"llama.attention.head_count_kv": 3}}, "cannot share 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_gguf_model_that_cannot_run(tmp_path, options, message):
    with pytest.raises(kp.KernportError, match=message):
        Model.load(Tiny().write_gguf(tmp_path / "bad.gguf", **options))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.alignment", 0),
        ("general.type", "adapter"),
        ("llama.attention.causal", False),
        ("llama.attention.head_count", 0),
        ("llama.attention.head_count", [4, 2]),
        ("llama.attention.layer_norm_rms_epsilon", None),
        ("llama.attention.sliding_window", 8),
        ("llama.expert_count", 8),
        ("llama.rope.dimension_count", 8),
        ("llama.rope.freq_base", float("nan")),
        ("llama.rope.scaling.type", "dynamic"),
        ("llama.some_future_scale", 2.0),
    ],
)
def test_a_gguf_setting_is_refused_by_name(tmp_path, key, value):
    with pytest.raises(kp.KernportError, match=key):
        Model.load(Tiny().write_gguf(tmp_path / "bad.gguf", metadata={key: value}))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("auto_map", {"AutoModelForCausalLM": "custom.Model"}),
        ("hidden_act", "gelu"),
        ("hidden_size", None),
        ("hidden_size", "64"),
        ("num_local_experts", 8),
        ("partial_rotary_factor", 0.5),
        ("quantization_config", {"quant_method": "awq"}),
        ("rms_norm_eps", None),
        ("rope_parameters", {"rope_type": "yarn", "factor": 4, "attn_factor": 0.9}),
        ("rope_parameters", {"full_attention": {"rope_theta": 10}}),
        ("rope_scaling", {"type": "dynamic", "factor": 2}),
        ("rope_scaling", {"factor": 2}),
        ("sliding_window", 8),
        ("tie_word_embeddings", "false"),
    ],
)
def test_a_setting_in_config_json_is_refused_by_name(tmp_path, key, value):
    with pytest.raises(kp.KernportError, match=key):
        Model.load(Tiny().write_folder(tmp_path, config={key: value}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": {"model_type": "gemma"}}, "family 'gemma'"),
        ({"config": {"tie_word_embeddings": True}}, "lm_head.weight differs"),
        ({"config": {"intermediate_size": 32}}, "mlp.gate_proj.weight has shape"),
        ({"tensors": {"lm_head.weight": None}}, "output.weight is missing"),
        ({"tensors": {"model.layers.0.self_attn.q_proj.bias": BIAS}}, "q_proj.bias"),
        ({"dtype": np.int8}, "dtype I8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_folder_that_cannot_run(tmp_path, options, message):
    with pytest.raises(kp.KernportError, match=message):
        Model.load(Tiny().write_folder(tmp_path, **options))


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors.index.json", "model-00002-of-00002.safetensors"]
)
def test_a_file_of_a_folder_cut_or_missing(tmp_path, name):
    path = Tiny().write_folder(tmp_path, shards=2) / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(kp.FormatError, match=name):
        Model.load(tmp_path)
    path.unlink()
    with pytest.raises(kp.FileError, match=name):
        Model.load(tmp_path)


def test_a_shard_outside_the_folder(tmp_path):
    index = Tiny().write_folder(tmp_path, shards=2) / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": "../other.safetensors"}}))
    with pytest.raises(kp.FormatError, match="outside its folder"):
        Model.load(tmp_path)


def test_redundant_tensors_and_a_byte_order_mark_change_nothing(tmp_path):
    tiny = Tiny(tied=True)
    redundant = {
        "lm_head.weight": tiny.weights["model.embed_tokens.weight"].copy(),
        "model.layers.0.self_attn.rotary_emb.inv_freq": BIAS,
    }
    plain = Model.load(tiny.write_folder(tmp_path / "plain"))
    for path in tiny.write_folder(tmp_path / "odd", tensors=redundant).glob("*.json"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    odd = Model.load(tmp_path / "odd")
    np.testing.assert_array_equal(
        odd.logits(odd.tokenize("hi")), plain.logits(plain.tokenize("hi"))
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "q3"}, "q3"),
        ({"context": 0}, "context"),
        ({"device": "abacus"}, "abacus"),
    ],
)
def test_bad_options_for_load(tiny_gguf, options, message):
    with pytest.raises(kp.KernportError, match=message):
        Model.load(tiny_gguf, **options)


def test_a_matrix_that_does_not_split_into_blocks_stays_floats(write):
    tiny = Tiny(feed_forward_width=80)

    def convert(matrix):
        return kp.dequantize(kp.quantize(matrix, "f16" if matrix.shape[1] == 80 else "q4_0"))

    with kp.using("fallback"):
        logits = Model.load(write(tiny), quantize="q4_0").logits([5, 6, 7])
    assert nmse(logits, tiny.logits([5, 6, 7], convert)) < 1e-6


@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_a_stray_scalar_is_named(tmp_path, quantize):
    folder = Tiny().write_folder(tmp_path, tensors={"input_scale": np.ones((), np.float32)})
    with pytest.raises(kp.Unsupported, match="input_scale"):
        Model.load(folder, quantize=quantize)
