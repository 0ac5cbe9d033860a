"""Installs as a user would: outside the checkout, into a new environment, with no compiler."""

import json
import shutil
import sys

import numpy as np
import onnx
import pytest

import kernport as kp
from tests.distributions import PROJECTS, ROOT, name_of, unpacked_sdist, wheel_of
from tests.helpers import run

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEWEST_PYTHON = ROOT / ".python-newest/bin/python"
RELU = """
    <ir_version: 10, opset_import: ["": 21]>
    relu (float[3] x) => (float[3] y) { y = Relu(x) }
"""


def backend_here():
    return kp.which("softmax", np.ones(3, "f"))


class User:
    """A new environment. Its programs and git are all that is on the PATH."""

    def __init__(self, python, folder):
        self.folder, self.programs = folder, folder / "venv/bin"
        run(python, "-m", "venv", folder / "venv")
        (self.programs / "git").symlink_to(shutil.which("git"))

    def run(self, program, *arguments):
        return run(
            self.programs / program,
            *arguments,
            cwd=self.folder,
            PATH=self.programs,
            PYTHONPATH=None,
            PYTHONDONTWRITEBYTECODE=None,
        )

    def install(self, *arguments):
        log = self.run("pip", "install", "--no-compile", "-vv", *arguments).stdout
        assert "for versions of kernport" not in log  # A stranger may own that name in an index.
        return log

    def installed(self):
        return {
            each["name"] for each in json.loads(self.run("pip", "list", "--format=json").stdout)
        }

    def backend(self):
        code = "import numpy, kernport; print(kernport.which('softmax', numpy.ones(3, 'f')))"
        return self.run("python", "-W", "error", "-c", code).stdout.strip()

    def check_front_ends(self):
        prompt = "What is the capital of France?"
        answer = self.run(
            "kernport", "generate", MODEL, prompt, "--max-tokens=8", "--temperature=0"
        )
        assert "Paris" in answer.stdout

        onnx.save(onnx.parser.parse_model(RELU), self.folder / "relu.onnx")
        np.save(self.folder / "x.npy", np.float32([-1, 0, 2]))
        self.run("kernport", "onnx", "run", "relu.onnx", "--input", "x=x.npy", "-o", "y.npz")
        with np.load(self.folder / "y.npz") as outputs:
            assert outputs["y"].tolist() == [0, 0, 2]


def test_each_layer_of_wheels_works_without_the_next(tmp_path):
    user = User(sys.executable, tmp_path)

    assert "for versions of numpy" in user.install(wheel_of("core"))
    assert not user.installed() & {"cffi", "llvmlite", "onnx", "tokenizers", "torch", "triton"}
    assert user.backend() == "fallback"
    assert user.run("kernport", "check").stdout.endswith(" 0 failed, 0 skipped\n")

    user.install(*map(wheel_of, ["plugins/graph", "plugins/llm", "plugins/onnx"]))
    assert not user.installed() & {"llvmlite", "torch", "triton"}
    user.check_front_ends()

    user.install(f"{wheel_of('plugins/jit')}[llvm]")
    assert user.backend() == "portable"
    user.check_front_ends()

    # Plugins for other hardware decline, also where they lack Triton.
    user.install("--no-deps", *map(wheel_of, PROJECTS))
    assert user.installed() >= set(map(name_of, PROJECTS))
    assert user.backend() == backend_here()
    user.check_front_ends()


def test_the_git_url_brings_the_plugin_for_this_machine_to_the_newest_python(tmp_path):
    assert NEWEST_PYTHON.exists(), f"{NEWEST_PYTHON} is missing; `make test-slow` fetches it"
    # A repository of its own, so that what is not committed here yet is tested too.
    repository = shutil.copytree(unpacked_sdist("."), tmp_path / "repository")
    (repository / "PKG-INFO").unlink()
    git = "git", "-c", "user.name=kernport", "-c", "user.email=", "-c", "commit.gpgsign=false"
    for command in ["init"], ["add", "."], ["commit", "--message=Everything"]:
        run(*git, *command, cwd=repository)

    user = User(NEWEST_PYTHON, tmp_path)
    user.install(f"git+{repository.as_uri()}", "hypothesis", "pytest", "pytest-timeout")
    backend = backend_here()
    parts = "all", "graph", "jit", "llm", "onnx", backend.replace("portable", "jit")
    ours = {name for name in user.installed() if name.startswith("kernport-")}
    assert ours == {f"kernport-{part}" for part in parts}
    assert user.backend() == backend

    # The kernel cache is shared, and Python 3.14 moved the items of a tuple.
    repeated = "import numpy, kernport; print([kernport.neg(numpy.ones(2, 'f')) for _ in range(9)])"
    assert run(sys.executable, "-c", repeated).stdout == user.run("python", "-c", repeated).stdout
    user.check_front_ends()

    # These depend on the interpreter: the layout of its objects, its locks and its bytecode.
    tests = "core/test_shortcuts.py", "plugins/jit/test_workers.py", "plugins/graph/test_jit.py"
    tests += ("plugins/graph/test_capture.py",)
    user.run("pytest", *(repository / "tests" / test for test in tests))
