"""The onnx package's own cases, through `onnx.backend.test`."""

import re
import unittest
import warnings
from unittest.mock import patch

import pytest

from kernport_onnx import backend, reference

pytestmark = pytest.mark.slow

#: What may fail, and why.
EXCUSED = {
    "bernoulli": "it expects certain random numbers",
    "(small_log_probability|sce_small_loss).*_expanded": "its graph rounds the expected value away",
    "attention_4d_causal_fp16": "it expects float16 sums, to within less than one rounding",
    "loop16_seq_none": "the runner cannot compare a tensor with no axes in a sequence",
    "scan_sum_cpu": "Scan of opset 8 is refused",
}


@pytest.fixture(scope="module")
def suites():
    from onnx.backend.test import BackendTest

    with warnings.catch_warnings(action="ignore"):  # Some cases overflow on purpose.
        return BackendTest(backend).test_cases


def outcomes(suite):
    """Each case's name, its error if it fails, and whether it needed the reference."""
    for case in unittest.defaultTestLoader.loadTestsFromTestCase(suite):
        if (name := case.id().rpartition(".")[2]).endswith("_cpu"):
            with (
                patch.object(reference, "apply", wraps=reference.apply) as spy,
                warnings.catch_warnings(action="ignore"),
            ):
                result = case.run(unittest.TestResult())
            problems = result.errors + result.failures + result.skipped
            yield name, problems and problems[0][1], spy.called


def test_the_node_cases(suites, capsys):
    results = list(outcomes(suites["OnnxBackendNodeModelTest"]))
    passed = [by_reference for _, error, by_reference in results if not error]
    ours_alone = passed.count(False)
    with capsys.disabled():
        print(f"\n{len(passed)} of {len(results)} pass, {ours_alone} with no reference operator")
    assert not {
        name: error
        for name, error, _ in results
        if error and not re.search("|".join(EXCUSED), name)
    }
    assert len(passed) >= 0.98 * len(results)
    assert ours_alone >= len(results) / 2


def test_the_simple_models(suites):
    failed = {
        name: error for name, error, _ in outcomes(suites["OnnxBackendSimpleModelTest"]) if error
    }
    assert not {name: error for name, error in failed.items() if "gradient" not in name}
