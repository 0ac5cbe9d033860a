import json
import re

import numpy as np
import pytest
from click.testing import CliRunner

import kernport as kp
from kernport_llm.commands.inspect import inspect
from tests.plugins.llm.tiny import Tiny


def run(*arguments):
    return CliRunner().invoke(inspect, [*map(str, arguments)], catch_exceptions=False).stdout


def test_the_family_and_its_sizes(write):
    tiny = Tiny(tied=True, layers=3)
    parameters = sum(array.size for array in tiny.weights.values())
    assert json.loads(run(write(tiny), "--json")).items() >= {
        ("family", "llama"),
        ("parameters", parameters),
        ("bytes", 4 * parameters),
        ("layers", 3),
        ("kv_heads", 2),
        ("vocabulary", 320),
        ("tied_embeddings", True),
    }


def test_each_format_has_the_backend_that_would_multiply_by_it(tmp_path):
    path, x = Tiny().write_gguf(tmp_path / "a.gguf", "q4_0"), np.ones((1, 64), np.float32)
    best = kp.which("linear", x, kp.quantize(x, "q4_0"))
    assert [line.split() for line in run(path, "--device=cpu").splitlines()[-2:]] == [
        ["q4_0", "16", "102,400", "57,600", best],
        ["f32", "5", "320", "1,280", "-"],
    ]
    with kp.using("fallback"):
        assert json.loads(run(path, "--json"))["formats"][0]["backend"] == "fallback"


def test_a_model_that_would_not_load_gets_the_reason(tmp_path):
    path = Tiny().write_gguf(tmp_path / "a.gguf", tensors={"blk.1.ffn_up.weight": None})
    with pytest.raises(kp.FormatError, match=r"ffn_up\.weight is missing"):
        run(path)


@pytest.mark.parametrize(
    ("metadata", "tokenizer", "template"),
    [
        ({}, "yes", "yes"),
        ({"tokenizer.chat_template": None}, "yes", "none"),
        ({"tokenizer.chat_template": "{% for %}"}, "yes", "refused: .*broken"),
        ({"tokenizer.ggml.pre": "novel"}, "refused: .*pre = 'novel'", "needs a tokenizer"),
    ],
)
def test_it_says_whether_the_model_can_take_text(tmp_path, metadata, tokenizer, template):
    path = Tiny().write_gguf(tmp_path / "a.gguf", metadata=metadata)
    assert re.search(f"^tokenizer +{tokenizer}.*\nchat template +{template}", run(path), re.M)
    assert re.match(tokenizer, json.loads(run(path, "--json"))["tokenizer"])


def test_so_it_does_of_a_family_that_is_refused(tmp_path):
    with pytest.raises(kp.Unsupported, match="mamba"):
        run(Tiny().write_gguf(tmp_path / "a.gguf", metadata={"general.architecture": "mamba"}))
