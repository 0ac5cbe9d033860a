"""Installs as a user would, and takes plugins away again."""

import sys
from pathlib import Path

import pytest

from tests.helpers import backend_names, run

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_one_command_runs_on_each_layer_of_plugins_with_no_compiler(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv/bin"

    def user(program, *arguments):
        return run(programs / program, *arguments, cwd=tmp_path, PATH=programs, PYTHONPATH=None)

    log = user("pip", "install", "-vv", ROOT).stdout
    assert "for versions of numpy" in log
    assert "for versions of kernport" not in log

    probe = "import numpy, kernport; print(kernport.which('softmax', numpy.ones(3, 'f')))"
    prompt = "What is the capital of France?"
    for backend in backend_names():
        assert user("python", "-c", probe).stdout == f"{backend}\n"
        answer = user("kernport", "generate", MODEL, prompt, "--max-tokens=8", "--temperature=0")
        assert "Paris" in answer.stdout
        assert "tokens" in answer.stderr
        if backend != "fallback":
            user("pip", "uninstall", "-y", f"kernport-{backend.replace('portable', 'jit')}")

    user("pip", "uninstall", "-y", "kernport-llm", "kernport-graph", "llvmlite", "cffi")
    assert user("kernport", "check").stdout.endswith(" 0 failed, 0 skipped\n")
