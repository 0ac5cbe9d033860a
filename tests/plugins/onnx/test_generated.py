"""Random nodes of every operator, against onnxruntime with its optimizer off."""

from contextlib import nullcontext

import pytest

import kernport as kp
from tests.plugins.onnx.generated import operators  # noqa: F401  It declares the generators.
from tests.plugins.onnx.generated.comparison import GENERATORS, check
from tests.plugins.onnx.generated.schemas import runnable, schemas

#: The first seeds run on the fallback, which has nothing to compile. So does every third after.
QUICK = 4


def compare(operator, seed):
    with kp.using("fallback") if seed < QUICK or seed % 3 == 0 else nullcontext():
        check(operator, seed)


def test_every_operator_that_onnxruntime_runs_has_a_generator():
    assert {operator for operator in schemas() if runnable(operator)} - GENERATORS.keys() == set()


@pytest.mark.parametrize("operator", sorted(GENERATORS))
def test_a_node_agrees_with_onnxruntime(operator, search):
    search(lambda seed: compare(operator, seed), QUICK)


@pytest.mark.slow
@pytest.mark.parametrize("operator", sorted(GENERATORS))
def test_compiled_kernels_agree_too(operator):
    for seed in range(QUICK, QUICK + 6):
        compare(operator, seed)
