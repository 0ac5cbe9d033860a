"""The real backend in Triton's interpreter, which needs a process of its own."""

import re
import sys
from pathlib import Path

import pytest

from tests.helpers import run

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def interpreted(*arguments, **options):
    command = sys.executable, "-m", "tests.plugin-gpu.interpreter", *arguments
    return run(*command, cwd=ROOT, TRITON_INTERPRET=1, **options)


@pytest.mark.parametrize("marker", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_results_are_right(marker):
    assert " passed" in interpreted("pytest", HERE / "results.py", "-q", "-m", marker).stdout


@pytest.mark.slow
def test_the_benchmark_misses_only_what_takes_a_real_gpu():
    done = interpreted(ROOT / "benchmarks/gpu.py", "--rehearse", "--jobs", 1, check=False)
    assert "cases failed" in done.stdout, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    for line in re.findall(".*(?:MISSED|NOT MEASURED)", done.stdout):
        assert re.search("share of|times PyTorch|tokens a second", line)
