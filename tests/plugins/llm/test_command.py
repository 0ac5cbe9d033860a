import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

from kernport_llm import Model
from kernport_llm.commands import generate
from tests.plugins.llm.tiny import Tiny

HELLO = [{"role": "user", "content": "hello"}]


def run(path, *options):
    return CliRunner().invoke(generate, [str(path), "hello", *options], catch_exceptions=False)


def test_the_answer_goes_to_stdout_and_the_rates_to_stderr(tiny_gguf, model):
    result = run(tiny_gguf, "--max-tokens", "6")
    assert result.stdout == "".join(model.chat(HELLO, max_tokens=6)) + "\n"
    assert re.fullmatch(
        r"stopped at --max-tokens 6\n"
        r"prompt: \d+ tokens.*tokens/s\ngeneration: 5 tokens.*tokens/s\n",
        result.stderr,
    )


def test_raw_or_without_a_template_it_continues_the_prompt(tiny_gguf, model, tmp_path):
    expected = "".join(model.generate("hello", max_tokens=6)) + "\n"
    base = Tiny(template=None).write_gguf(tmp_path / "base.gguf")
    assert run(tiny_gguf, "--max-tokens=6", "--raw").stdout == expected
    assert run(base, "--max-tokens=6").stdout == expected


def test_options_reach_the_model(tiny_gguf):
    model = Model.load(tiny_gguf, quantize="q4_0", context=20)
    expected = "".join(model.chat(HELLO, temperature=2, top_k=50, top_p=0.9, seed=3))
    options = "--quantize=q4_0 --context=20 --temperature=2 --top-k=50 --top-p=0.9 --seed=3"
    result = run(tiny_gguf, *options.split())
    assert result.stdout == expected + "\n"
    assert "the context of 20 tokens is full" in result.stderr


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)


def test_an_error_is_one_line(tmp_path):
    result = python("-m", "kernport", "generate", tmp_path / "typo.gguf", "hello")
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(r".*no file or folder at .*typo\.gguf\n", result.stderr)


@pytest.mark.parametrize(
    "program",
    ["kp.backends()", "from kernport_llm import Model; Model.load(sys.argv[1]).logits([5])"],
    ids=["any use of kernport", "a GGUF file by ids"],
)
def test_libraries_are_imported_only_when_needed(program, tiny_gguf):
    result = python("-c", f"import sys, kernport as kp; {program}; print(*sys.modules)", tiny_gguf)
    modules = set(result.stdout.split())
    assert "kernport_llm.plugin" in modules
    assert not modules & {"click", "gguf", "huggingface_hub", "jinja2", "safetensors", "tokenizers"}
