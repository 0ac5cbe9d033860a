import math
import re
from pydoc_data.topics import topics

import numpy as np
import pytest
import tokenizers
from click.testing import CliRunner

import kernport as kp
from kernport_llm import Model
from kernport_llm.commands.perplexity import perplexity as command
from kernport_llm.perplexity import perplexity
from kernport_llm.quantize import quantize_model
from tests import llama_cpp
from tests.plugins.llm.tiny import BOS, Tiny, byte_level_tokenizer

TEXT = "the user said <|im_end|> to the world in 2024,\nand then it's over for naïve cafés\n" * 4


def test_the_second_half_of_each_chunk_is_scored(model):
    engine = tokenizers.Tokenizer.from_str(byte_level_tokenizer().to_str())
    engine.encode_special_tokens = True
    ids, losses = engine.encode(TEXT).ids, []
    for start in (0, 32):
        chunk = [BOS, *ids[start + 1 : start + 32]]
        odds = np.exp(Tiny().logits(chunk))
        losses += [-math.log(odds[at - 1, chunk[at]] / odds[at - 1].sum()) for at in range(17, 32)]
    value = math.exp(np.mean(losses))
    wanted = value, value * np.std(losses, ddof=1) / math.sqrt(30), 30
    assert perplexity(model, TEXT, context=32, chunks=2) == pytest.approx(wanted, 1e-3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_reads_a_file_however_it_was_saved(tiny_gguf, model, tmp_path, encoding):
    (path := tmp_path / "text.txt").write_text(TEXT, encoding, newline="\r\n")
    result = CliRunner().invoke(command, [str(tiny_gguf), str(path), "--context=32"])
    printed = re.fullmatch(r"perplexity (\S+) \+/- (\S+) over (\d+) tokens\n", result.stdout)
    assert [*map(float, printed.groups())] == pytest.approx(perplexity(model, TEXT, 32), 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"the text has \d+ tokens, and one chunk takes 512"),
        ({"context": 4096}, "context of 2048"),
        ({"context": 2}, "context"),
        ({"context": 32, "chunks": 0}, "chunks"),
    ],
)
def test_bad_options(model, options, message):
    with pytest.raises(kp.InvalidArgument, match=message):
        perplexity(model, TEXT, **options)


@pytest.mark.slow
@pytest.mark.parametrize("add_bos", [True, False])
def test_llama_perplexity_scores_the_same_tokens(tmp_path, add_bos):
    metadata = {"tokenizer.ggml.add_bos_token": add_bos}
    path = Tiny(vocabulary=300).write_gguf(tmp_path / "a.gguf", metadata=metadata)
    (text := tmp_path / "text.txt").write_text(TEXT * 5, "utf-8")
    found = perplexity(Model.load(path), TEXT * 5, context=256)
    assert found.value == pytest.approx(llama_cpp.perplexity(path, text, 256), 1e-3)


@pytest.fixture
def prose(tmp_path):
    (path := tmp_path / "prose.txt").write_text(topics["objects"] + topics["naming"], "utf-8")
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "openai-community/gpt2",
    ],
)
def test_real_weights_agree_with_llama_perplexity(name, prose, tmp_path):
    quantize_model(name, path := tmp_path / "f16.gguf", "f16")
    found = perplexity(Model.load(name), prose.read_text("utf-8"), context=256, chunks=1)
    assert found.value < 60
    assert found.value == pytest.approx(llama_cpp.perplexity(path, prose, 256, chunks=1), 0.005)
    path.unlink()


@pytest.mark.slow
def test_our_q4_k_m_is_no_worse_than_that_of_llama_quantize(prose, tmp_path):
    """GPT-2, because SmolLM2's rows mostly do not split into blocks of 256."""
    quantize_model("openai-community/gpt2", source := tmp_path / "f16.gguf", "f16")
    quantize_model(source, ours := tmp_path / "ours.gguf", "q4_k_m")
    theirs = llama_cpp.quantize(source, tmp_path / "theirs.gguf", "q4_k_m")
    assert ours.stat().st_size <= theirs.stat().st_size
    assert llama_cpp.perplexity(ours, prose, 256, 4) <= llama_cpp.perplexity(theirs, prose, 256, 4)
