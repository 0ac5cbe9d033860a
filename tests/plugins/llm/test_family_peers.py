"""Each family against implementations that we did not write: transformers and llama.cpp."""

import sys
from dataclasses import replace
from pydoc_data.topics import topics

import numpy as np
import pytest

from benchmarks import random_model
from kernport_llm import Model, runner
from tests import llama_cpp
from tests.helpers import run
from tests.plugins.llm import members
from tests.plugins.llm.members import FAMILIES, FOLDER_OPTIONS, OPTIONS, WINDOWS
from tests.plugins.llm.test_against_transformers import load_peer, log_softmax, peer_logits
from tests.plugins.llm.tiny import nmse

pytestmark = pytest.mark.slow

IDS = np.random.default_rng(0).integers(320, size=40).tolist()
TOLERANCE = 1e-5
BOTH = FAMILIES | OPTIONS
FOLDERS = BOTH | FOLDER_OPTIONS | {f"{name} window": each for name, each in WINDOWS.items()}


def transformers_peer(member, folder):
    """transformers lacks Baichuan and ChatGLM, but has their arithmetic under other names."""
    twin = {"baichuan": members.llama, "chatglm": members.glm}.get(member.model_type, member)
    return load_peer(member.as_family(twin).write_folder(folder / "peer"))


def check_prefill_and_decode(source, expected, monkeypatch):
    model = Model.load(source)
    assert nmse(model.logits(IDS), expected) < TOLERANCE
    # Decoding is given the tokens one at a time, and so turns those within reach by short factors.
    start = 32 if model.config.ropes and model.config.ropes[0].reach == 32 else 0
    monkeypatch.setattr(runner, "CHUNK", 1)
    assert nmse(model.logits(IDS)[start:], expected[start:]) < TOLERANCE


@pytest.mark.parametrize("name", [name for name in FOLDERS if name != "baichuan 13B"])
def test_a_folder_as_transformers(name, tmp_path, monkeypatch):
    expected = peer_logits(transformers_peer(FOLDERS[name], tmp_path), IDS)
    check_prefill_and_decode(FOLDERS[name].write_folder(tmp_path, shards=3), expected, monkeypatch)


@pytest.mark.parametrize("name", BOTH)
def test_a_gguf_file_as_llama_cpp(name, tmp_path, monkeypatch):
    path = BOTH[name].write_gguf(tmp_path / "tiny.gguf")
    check_prefill_and_decode(path, llama_cpp.logits(path, IDS), monkeypatch)


@pytest.mark.parametrize(
    "name", [name for name in FOLDERS if FOLDERS[name].model_type not in ("baichuan", "chatglm")]
)
def test_a_folder_that_transformers_saved(name, tmp_path):
    (peer := transformers_peer(FOLDERS[name], tmp_path)).save_pretrained(tmp_path / "saved")
    assert nmse(Model.load(tmp_path / "saved").logits(IDS), peer_logits(peer, IDS)) < TOLERANCE


def test_gemma_3_beside_its_vision_tower(tmp_path):
    import torch
    import transformers

    text = transformers_peer(members.gemma3, tmp_path)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 16, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    peer = transformers.Gemma3ForConditionalGeneration(config).to(torch.float32).eval()
    peer.model.language_model.load_state_dict(text.model.state_dict())
    peer.requires_grad_(False).save_pretrained(tmp_path / "saved")
    assert nmse(Model.load(tmp_path / "saved").logits(IDS), peer_logits(peer, IDS)) < TOLERANCE


CONVERT = """
import json, pathlib, sys
source, *folders = sys.argv[1:]
sys.path[:0] = source, source + "/gguf-py"
import conversion, gguf
for folder in map(pathlib.Path, folders):
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    kind = conversion.get_model_class(name)
    kind.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("no_vocab")
    kind(folder, gguf.LlamaFileType.ALL_F32, folder / "converted.gguf", eager=True).write()
"""


def test_what_llama_cpps_converter_makes_of_each_folder(tmp_path):
    # Its Baichuan converter calls itself without end, and it cuts Gemma's vocabulary to the tokens.
    chosen = {
        name: replace(each, vocabulary=303) if each.architecture == "gemma3" else each
        for name, each in (BOTH | {"phi3 window": WINDOWS["phi3"]}).items()
        if each.architecture != "baichuan"
    }
    folders = {name: each.write_folder(tmp_path / name) for name, each in chosen.items()}
    run(sys.executable, "-c", CONVERT, llama_cpp.SOURCE, *folders.values())
    ids = [id % 300 for id in IDS]
    for name, folder in folders.items():
        converted = Model.load(folder / "converted.gguf").logits(ids)
        assert nmse(converted, Model.load(folder).logits(ids)) < TOLERANCE, name


@pytest.mark.parametrize("name", WINDOWS)
def test_a_window_of_8_after_a_rewind(name, tmp_path):
    peer, model = transformers_peer(WINDOWS[name], tmp_path), Model.load(tmp_path / "peer")
    for ids in IDS, [*IDS[:20], 1, 2, 3], IDS[:11]:
        answer = list(model.generate_ids(ids, max_tokens=10, temperature=0, ignore_eos=True))
        assert answer == peer_logits(peer, ids + answer)[len(ids) - 1 : -1].argmax(-1).tolist()


def test_longrope_within_its_reach_and_beyond(write, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "CHUNK", 1)
    peer = transformers_peer(members.longrope, tmp_path)
    within, beyond = peer_logits(peer, IDS[:32]), peer_logits(peer, IDS)
    assert nmse(within, beyond[:32]) > 0.01
    model = Model.load(write(members.longrope))
    assert nmse(model.logits(IDS[:32]), within) < TOLERANCE
    assert nmse(model.logits(IDS), beyond) < TOLERANCE


@pytest.mark.parametrize("position", [1, 8_193, 100_000])
def test_yarn_far_into_the_context(position, write, tmp_path):
    import torch

    member = replace(
        OPTIONS["yarn"],
        context=131_072,
        head_width=64,
        rope_base=1e6,
        rope_scaling=members.YARN | {"original_max_position_embeddings": 32_768},
        keys=OPTIONS["yarn"].keys | {"rope.scaling.original_context_length": 32_768},
    )
    peer = transformers_peer(member, tmp_path).model.rotary_emb
    cos, sin = (x[0, :, :32].numpy() for x in peer(torch.zeros(1), torch.tensor([[position]])))
    ours = Model.load(write(member)).config.rope.rotations(np.array([position]))
    # transformers works out each angle in float32, so its own error grows with the angle.
    allowed = (1 + position * peer.inv_freq.numpy()) * 4 * np.finfo(np.float32).eps
    assert np.all(np.hypot(ours[0] - cos, ours[1] - sin) < allowed)


def test_the_real_gpt_2():
    model, peer = Model.load("openai-community/gpt2"), load_peer("openai-community/gpt2")
    ids = model.tokenize(" ".join(topics["objects"].split()))[:256]
    ours, theirs = model.logits(ids), peer_logits(peer, ids)
    assert nmse(log_softmax(ours), log_softmax(theirs)) < TOLERANCE
    ours, theirs = (np.exp(-log_softmax(x)[range(255), ids[1:]].mean()) for x in (ours, theirs))
    print(f"perplexity: {ours:.4f}, and by transformers {theirs:.4f}")
    assert ours == pytest.approx(theirs, rel=0.005)

    answer = list(model.generate_ids(ids[:32], max_tokens=16, temperature=0, ignore_eos=True))
    assert answer == peer_logits(peer, ids[:32] + answer)[31:-1].argmax(-1).tolist()


@pytest.mark.parametrize("name", random_model.SHAPES)
def test_the_models_for_timing_mean_the_same_to_both(name, tmp_path):
    shape = random_model.SHAPES[name]
    layers = shape.layers if shape.architecture == "baichuan" else 6
    small = {"width": 2 * shape.head_width, "heads": 2, "kv_heads": 2, "vocabulary": 320}
    inner = shape.keys.get("expert_feed_forward_length", 64)
    random_model.write(replace(shape, layers=layers, inner=inner, **small), tmp_path / "a.gguf")
    ours = Model.load(tmp_path / "a.gguf").logits(IDS[:4])
    # Each rounds activations to int8 in its own way.
    assert nmse(ours, llama_cpp.logits(tmp_path / "a.gguf", IDS[:4])) < 1e-2
