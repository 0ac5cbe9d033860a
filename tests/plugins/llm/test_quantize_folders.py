"""A folder written as GGUF is the same model, to kernport and to llama.cpp, or is refused."""

import json
from dataclasses import replace

import gguf
import ml_dtypes
import numpy as np
import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

import kernport as kp
from kernport_llm import Model
from kernport_llm.files.gguf import read_gguf
from kernport_llm.quantize import quantize_model
from tests import llama_cpp
from tests.helpers import nmse
from tests.plugins.llm.members import FAMILIES, FOLDER_OPTIONS, OPTIONS, WINDOWS
from tests.plugins.llm.tiny import Tiny

IDS = np.random.default_rng(0).integers(3, 300, 40).tolist()
ONLY_FROM_GGUF = "baichuan 7B", "baichuan 13B", "chatglm"
MEMBERS = {name: each for name, each in (FAMILIES | OPTIONS).items() if name not in ONLY_FROM_GGUF}
MEMBERS["gemma3 pattern"] = WINDOWS["gemma3"]
CHAT = [{"role": "user", "content": "it's 2024 <|im_end|>"}]


def converted(folder, mix="f16"):
    quantize_model(folder, target := folder / "model.gguf", mix)
    return target


@pytest.mark.parametrize("name", MEMBERS)
def test_the_file_gives_the_logits_of_the_folder(tmp_path, name):
    folder = MEMBERS[name].write_folder(tmp_path, dtype=np.float16)
    with kp.using("fallback"):
        assert (
            nmse(Model.load(converted(folder)).logits(IDS), Model.load(folder).logits(IDS)) < 1e-6
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", MEMBERS)
def test_and_so_it_does_in_llama_cpp(tmp_path, name):
    folder = MEMBERS[name].write_folder(tmp_path, dtype=np.float16)
    with kp.using("fallback"):
        assert nmse(llama_cpp.logits(converted(folder), IDS), Model.load(folder).logits(IDS)) < 1e-4


def test_the_tensors_are_those_of_the_same_model_from_gguf(tmp_path):
    tiny = FAMILIES["qwen3moe"]
    quantize_model(tiny.write_gguf(tmp_path / "a.gguf"), tmp_path / "b.gguf", "q4_0")
    found, wanted = (
        {each.name: (each.tensor_type, bytes(each.data)) for each in gguf.GGUFReader(path).tensors}
        for path in (converted(tiny.write_folder(tmp_path, shards=2), "q4_0"), tmp_path / "b.gguf")
    )
    assert found == wanted


def test_the_tokenizer_the_end_tokens_and_the_sampling_go_along(tmp_path):
    folder = Tiny().write_folder(tmp_path, dtype=ml_dtypes.bfloat16)
    generation = {"eos_token_id": [1, 2, 77, 78, 79], "do_sample": True, "top_p": 0.5, "top_k": 7}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    before, after = Model.load(folder), Model.load(converted(folder, "q8_0"))
    assert after.tokenizer.encode_chat(CHAT) == before.tokenizer.encode_chat(CHAT)
    assert (after.end_ids, after.sampling) == (before.end_ids, before.sampling)
    assert (
        gguf.GGUFReader(folder / "model.gguf").fields["tokenizer.ggml.pre"].contents() == "smollm"
    )


@pytest.mark.parametrize(
    ("member", "message"),
    [
        (WINDOWS["mistral"], "sliding window"),
        (WINDOWS["qwen2"], "sliding window"),
        (FOLDER_OPTIONS["shares that do not add up"], "experts"),
        (FOLDER_OPTIONS["yarn in detail"], "rope scaling"),
        (FOLDER_OPTIONS["yarn's own magnitude"], "rope scaling"),
        (replace(FAMILIES["qwen2"], rope_scaling=OPTIONS["llama3 rope"].rope_scaling), "rope scal"),
        (replace(FAMILIES["gemma3"], head_width=16), "attention scale"),
        (Tiny(context=2**40), "cannot hold"),
        (FAMILIES["chatglm"], "only from a GGUF file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_gguf_cannot_record_is_refused(tmp_path, member, message):
    with pytest.raises(kp.KernportError, match=message):
        converted(member.write_folder(tmp_path))
    assert not list(tmp_path.glob("*.gguf"))


@pytest.mark.parametrize(
    ("part", "value"),
    [("pre_tokenizer", pre_tokenizers.Whitespace()), ("normalizer", normalizers.Lowercase())],
    ids=["words", "case"],
)
def test_so_is_a_tokenizer_that_would_change(tmp_path, part, value):
    path = str(Tiny().write_folder(tmp_path) / "tokenizer.json")
    setattr(engine := tokenizers.Tokenizer.from_file(path), part, value)
    engine.save(path)
    with pytest.raises(kp.Unsupported, match=r"tokenizer\.json cuts"):
        converted(tmp_path)


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word"])
def test_a_flag_that_other_programs_will_miss_is_kept_and_reported(tmp_path, caplog, flag):
    path = str(Tiny().write_folder(tmp_path) / "tokenizer.json")
    converted(tmp_path).unlink()
    assert not caplog.text
    engine = tokenizers.Tokenizer.from_file(path)
    engine.add_tokens([tokenizers.AddedToken("<x>", **{flag: True})])
    engine.save(path)
    text = "a <x> a<x>a"
    assert Model.load(converted(tmp_path)).tokenize(text) == engine.encode(text).ids
    assert f"other ids round added tokens, as in {text!r}" in caplog.text


def test_so_is_a_start_of_two_tokens(tmp_path, caplog):
    engine = tokenizers.Tokenizer.from_file(
        path := str(Tiny().write_folder(tmp_path) / "tokenizer.json")
    )
    engine.post_processor = tokenizers.processors.TemplateProcessing(
        "</s> <s> $A", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    engine.save(path)
    assert Model.load(converted(tmp_path)).tokenize("a") == engine.encode("a").ids
    assert "starts each text with the ids [1, 0]" in caplog.text


@pytest.mark.parametrize("name", ["qwen3moe", "gpt2", "phi3"])
def test_a_mix_is_the_same_at_load_as_in_a_file(tmp_path, name):
    folder = FAMILIES[name].write_folder(tmp_path)
    with kp.using("fallback"):
        stored = Model.load(converted(folder, "q4_k_m")).logits(IDS)
        assert nmse(Model.load(folder, quantize="Q4_K_M").logits(IDS), stored) < 1e-9


def test_no_file_of_the_folder_is_overwritten(tmp_path):
    with pytest.raises(kp.InvalidArgument, match="the model being read"):
        quantize_model(
            Tiny().write_folder(tmp_path), tmp_path / "model.safetensors", overwrite=True
        )


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["always", "first", "never"])
def test_a_sentencepiece_vocabulary_gives_the_same_ids_in_llama_cpp(tmp_path, scheme):
    from transformers.tokenization_utils_base import generate_merges

    source = llama_cpp.SOURCE / "models/ggml-vocab-llama-spm.gguf"
    real = read_gguf(source).metadata.under("tokenizer.ggml.")
    ids = {token: id for id, token in enumerate(real.get("tokens"))}
    merges = generate_merges(ids, dict(zip(ids, real.get("scores"), strict=True)))
    engine = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    engine.add_special_tokens(["<unk>", "<s>", "</s>"])
    engine.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    engine.save(str(Tiny(vocabulary=len(ids)).write_folder(tmp_path) / "tokenizer.json"))

    text = source.with_suffix(".gguf.inp").read_text("utf-8").strip()
    (tmp_path / "text").write_text(text, "utf-8")
    wanted, path = engine.encode(text).ids, converted(tmp_path)
    options = "--file", tmp_path / "text", "--ids", "--no-escape", "--log-disable"
    assert json.loads(llama_cpp.program("llama-tokenize", "-m", path, *options).stdout) == wanted
    assert Model.load(path).tokenize(f"{text}</s>a") == engine.encode(f"{text}</s>a").ids
