"""Runs the wheels in a real Windows Python, under the Wine that tools/make-windows has unpacked."""

import json
import platform
import subprocess

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from benchmarks import onnx_zoo as zoo
from kernport.conformance import TABLE
from tests import emulated_check
from tests.distributions import ROOT, new_folder
from tests.emulation import Report, python_path, tiny_llamas
from tests.helpers import environment, nmse
from tests.plugins.onnx.written import onnxruntime

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="Wine needs an x86 processor"),
]

PYTHON = ROOT / ".windows/py"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AWKWARD = "Zoë's 模型 (1)"  # Neither Windows' code page nor its shell takes this as it is.


def windows(*arguments, cwd=None, **variables):
    """What Python prints there, as bytes."""
    assert PYTHON.exists(), f"{PYTHON} is missing; `make test-slow` unpacks it"
    wheels = python_path("plugins/onnx", "plugin-x86", "plugin-arm").split(":")
    wheels = ";".join(f"Z:{folder}" for folder in wheels)
    done = subprocess.run(
        [PYTHON, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        cwd=cwd,
        env=environment(PYTHONPATH=wheels, LC_ALL="C.UTF-8", **variables),
    )
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
    return done.stdout


@pytest.mark.parametrize(("backend", "step"), [("x86", 1), ("portable", 7)])
def test_the_conformance_suite_and_tiny_llamas(backend, step):
    arguments = emulated_check.__file__, tiny_llamas() if step == 1 else new_folder(), 0, step
    report = Report(**json.loads(windows("-P", *arguments, KERNPORT_BACKENDS=backend)))
    assert (report.backend, report.cases("failed")) == (backend, [])
    assert len(report.outcomes) == len(TABLE[::step]) < 2 * len(report.cases("passed"))
    assert step > 1 or report.wrong_logits() == {}


@pytest.mark.parametrize("part", ["workers", "cache", "compiler"])
def test_the_tests_of_a_part(part):
    windows("-m", "pytest", "-p", "no:cacheprovider", f"tests/plugins/jit/test_{part}.py", cwd=ROOT)


def test_a_language_model_is_converted_and_answers(tmp_path):
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    file, cache = tmp_path / f"{AWKWARD}.gguf", tmp_path / AWKWARD
    windows("-m", "kernport", "quantize", folder, file, "--format=q8_0")
    assert b"llama" in windows("-m", "kernport", "inspect", file)
    command = "-m", "kernport", "generate", "--max-tokens=8", "--temperature=0", file
    assert b"Paris" in windows(*command, "What is the capital of France?", KERNPORT_CACHE=cache)
    assert list(cache.glob("*.kernel"))
    answer = windows(*command, "--raw", "模型 模型 模型 模型 模型", KERNPORT_CACHE=cache)
    assert "模型" in answer.decode()


def test_an_onnx_model_agrees_with_onnxruntime_here(tmp_path):
    path, feeds = zoo.model_path("minilm"), zoo.feeds("minilm", 2, 37)
    for name, array in feeds.items():
        np.save(tmp_path / f"{name}.npy", array)
    inputs = [f"--input={name}={name}.npy" for name in feeds]
    windows("-m", "kernport", "onnx", "run", path, *inputs, "-o", f"{AWKWARD}.npz", cwd=tmp_path)
    with np.load(tmp_path / f"{AWKWARD}.npz") as outputs:
        (found,), (wanted,) = outputs.values(), onnxruntime(path).run(None, feeds)
    assert nmse(found, wanted) < 1e-8


def test_an_argument_is_not_taken_for_a_pattern_or_a_variable(tmp_path):
    (tmp_path / "a file").touch()
    for argument in "*", "%OS%":
        with pytest.raises(AssertionError) as failure:
            windows("-m", "kernport", "check", "--backend", argument, cwd=tmp_path)
        assert f"unknown backend '{argument}'" in str(failure.value)
