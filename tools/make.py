"""`make run` and `make test` with Python alone, so on Windows too. The Makefile installs with it.

python tools/make.py run [MODEL [PROMPT]]
python tools/make.py test [PYTEST-ARGUMENTS...]
python tools/make.py install [DEPENDENCY-GROUPS...]
"""

import signal
import subprocess
import sys
from pathlib import Path

MODEL, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "Why is the sky blue?"

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
PROJECTS = [
    file
    for folders in ("core", "plugins/*", "plugin-*")
    for file in sorted(ROOT.glob(f"{folders}/pyproject.toml"))
]
# One needs a cross-compiler and the other Triton, which `run` should not pay for.
EXTRA = [ROOT / folder / "pyproject.toml" for folder in ("plugin-rvv", "plugin-gpu")]


def run(model="", prompt=""):
    install()
    arguments = "generate", "--", model or MODEL, prompt or PROMPT
    call(PYTHON, "-m", "kernport", *arguments, cwd=None, stdin=subprocess.DEVNULL)


def test(*arguments):
    install()
    if subprocess.run([PYTHON, "-c", "import llvmlite"], capture_output=True).returncode:
        sys.exit("The tests need llvmlite, which has no wheel here. See docs/installing.md.")
    install("test")
    call(PYTHON, "-m", "pytest", *arguments)


def install(*groups):
    """Each step leaves a stamp, and runs again when a file that it depends on is newer."""
    if is_stale(installed := VENV / "installed", PROJECTS):
        call(sys.executable, "-m", "venv", VENV)
        pip("pip>=25.1")
        # One command names every sibling by path, so none is looked for in a package index.
        pip(*(f"--editable={each.parent}" for each in PROJECTS if each not in EXTRA))
        installed.touch()
    if groups and is_stale(extra := VENV / "extra", [installed]):
        pip("--no-deps", *(f"--editable={each.parent}" for each in EXTRA))
        extra.touch()
    for group in groups:
        if is_stale(stamp := VENV / f"group-{group}", [extra, ROOT / "pyproject.toml"]):
            pip("--group", group)
            stamp.touch()


def is_stale(stamp, sources):
    return not stamp.exists() or any(x.stat().st_mtime > stamp.stat().st_mtime for x in sources)


def pip(*arguments):
    call(PYTHON, "-m", "pip", "install", "--quiet", *arguments)


def call(*command, cwd=ROOT, stdin=None):
    if status := subprocess.call(command, cwd=cwd, stdin=stdin):
        sys.exit(status)


COMMANDS = {each.__name__: each for each in (run, test, install)}

if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036  macOS comes with an older one.
        sys.exit(f"kernport needs Python 3.11 or newer, and {sys.executable} is older.")
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the program that it waits for.
    COMMANDS[sys.argv[1]](*sys.argv[2:])
