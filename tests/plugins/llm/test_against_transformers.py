"""Against an implementation that we did not write, on tiny random models and on a real one."""

import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest

import kernport as kp
from kernport_llm import Model, runner
from tests.plugins.llm.tiny import LINEAR, LLAMA3, VARIANTS, Tiny, nmse

pytestmark = pytest.mark.slow

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]
BACKENDS = [backend.name for backend in kp.backends() if backend.available]


def load_peer(source):
    import torch
    import transformers

    peer = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return peer.requires_grad_(False)


def peer_logits(peer, ids):
    import torch

    return peer(torch.tensor([ids])).logits[0].numpy()


@pytest.mark.parametrize("chunk", [512, 1], ids=["prefill", "decode"])
@pytest.mark.parametrize("name", VARIANTS)
def test_tiny_models(name, chunk, write, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "CHUNK", chunk)
    tiny, ids = VARIANTS[name], np.random.default_rng(0).integers(320, size=300).tolist()
    expected = peer_logits(load_peer(tiny.write_folder(tmp_path / "peer")), ids)
    assert nmse(Model.load(write(tiny)).logits(ids), expected) < 1e-6


def test_a_folder_that_transformers_saved(tmp_path):
    peer = load_peer(Tiny(rope_scaling=LLAMA3, tied=True).write_folder(tmp_path / "peer"))
    peer.save_pretrained(tmp_path / "saved", max_shard_size="100KB")
    ids = list(range(100))
    assert nmse(Model.load(tmp_path / "saved").logits(ids), peer_logits(peer, ids)) < 1e-6


@pytest.mark.parametrize("position", [1, 8_193, 100_000])
@pytest.mark.parametrize(
    "scaling",
    [LINEAR, LLAMA3 | {"original_max_position_embeddings": 8192}],
    ids=["linear", "llama3"],
)
def test_rope_far_into_the_context(scaling, position, write, tmp_path):
    import torch

    tiny = Tiny(context=131_072, head_width=64, rope_base=500_000.0, rope_scaling=scaling)
    peer = load_peer(tiny.write_folder(tmp_path / "peer")).model.rotary_emb
    cos, sin = (x[0, :, :32].numpy() for x in peer(torch.zeros(1), torch.tensor([[position]])))
    ours = Model.load(write(tiny)).config.rope.rotations(np.array([position]))
    # transformers works out each angle in float32, so its own error grows with the angle.
    allowed = (1 + position * peer.inv_freq.numpy()) * 4 * np.finfo(np.float32).eps
    assert np.all(np.hypot(ours[0] - cos, ours[1] - sin) < allowed)


def test_smollm_gives_the_same_greedy_answer():
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    ids = prompt["input_ids"][0].tolist()
    answer = load_peer(SMOLLM).generate(**prompt, max_new_tokens=48, do_sample=False)[0, len(ids) :]

    model = Model.load(SMOLLM)
    assert model.tokenizer.encode_chat(QUESTION) == ids
    expected = tokenizer.decode(answer, skip_special_tokens=True)
    assert "".join(model.chat(QUESTION, max_tokens=48)) == expected


@pytest.fixture(scope="module", params=["q4_0", "q8_0"])
def quantized(request):
    """The model, the ids of real text, and float32 logits from the same weights."""
    model, peer = Model.load(SMOLLM, quantize=request.param), load_peer(SMOLLM)
    for matrix in (p.numpy() for p in peer.parameters() if p.ndim == 2):
        matrix[...] = kp.dequantize(kp.quantize(matrix, request.param))
    ids = model.tokenize(" ".join(topics["objects"].split()))[:512]
    assert len(ids) == 512
    return model, ids, peer_logits(peer, ids)


def log_softmax(logits):
    shifted = np.float64(logits - logits.max(-1, keepdims=True))
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@pytest.mark.parametrize(
    ("backend", "chunk"),
    # The fallback dequantizes every matrix in every pass, so 512 passes would take minutes.
    [(name, 512) for name in BACKENDS] + [(name, 1) for name in BACKENDS if name != "fallback"],
)
def test_quantized_smollm_stays_close_to_float32(quantized, backend, chunk, monkeypatch):
    monkeypatch.setattr(runner, "CHUNK", chunk)
    model, ids, expected = quantized
    with kp.using(backend):
        ours, theirs = log_softmax(model.logits(ids)), log_softmax(expected)
    divergence = np.sum(np.exp(theirs) * (theirs - ours), -1).mean()
    print(f"mean KL divergence: {divergence:.2e}")
    assert divergence <= 0.005


def test_the_command_streams_an_answer():
    command = ["generate", SMOLLM, "Why is the sky blue?", "--max-tokens", "400"]
    with subprocess.Popen(
        [sys.executable, "-m", "kernport", *command], stdout=subprocess.PIPE
    ) as process:
        start = process.stdout.read1()
        first_words = start + process.stdout.read(15)
        process.terminate()
    assert first_words.startswith(b"The sky is blue")
    assert not start.endswith(b"\n")  # so it came before the answer was whole
