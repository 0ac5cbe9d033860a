"""The onnx package's own cases, through `onnx.backend.test`."""

import unittest
import warnings

import pytest

from kernport_onnx import backend

pytestmark = pytest.mark.slow

#: Each with and without the suffix "_expanded".
BERNOULLI = "bernoulli", "bernoulli_double", "bernoulli_seed"
#: Each with the suffixes "_expanded" and "_expanded_ver18". The operator itself passes.
LOG_SOFTMAX = [
    f"logsoftmax_small_log_probability_{dtype}_axis_{axis}"
    for dtype in ("float16", "float32", "float64")
    for axis in (-1, 0, 1)
]

#: The cases that fail, and why. They must, and no other may.
FAILING = {
    **{
        name + suffix: "it expects certain random numbers"
        for name in BERNOULLI
        for suffix in ("", "_expanded")
    },
    **{
        name + suffix: "its own graph adds the expected value to 1, which rounds it away"
        for name in LOG_SOFTMAX
        for suffix in ("_expanded", "_expanded_ver18")
    },
    "attention_4d_causal_fp16_expanded": "it expects float16 sums, to within less than a rounding",
    "loop16_seq_none": "the runner cannot compare a tensor with no axes in a sequence",
    "scan_sum": "Scan of opset 8 is refused when the model loads",
}
FAILING_MODELS = dict.fromkeys(
    ["gradient_of_add", "gradient_of_add_and_mul"], "Gradient is refused when the model loads"
)


@pytest.fixture(scope="module")
def suites():
    from onnx.backend.test import BackendTest

    with warnings.catch_warnings(action="ignore"):  # Some cases overflow on purpose.
        return BackendTest(backend).test_cases


def failures(suite):
    """The name and the error of each case that fails."""
    for case in unittest.defaultTestLoader.loadTestsFromTestCase(suite):
        if (name := case.id().rpartition(".")[2]).endswith("_cpu"):
            with warnings.catch_warnings(action="ignore"):
                result = case.run(unittest.TestResult())
            for _, error in result.errors + result.failures + result.skipped:
                yield name.removeprefix("test_").removesuffix("_cpu"), error


@pytest.mark.parametrize(
    ("suite", "failing"),
    [("OnnxBackendNodeModelTest", FAILING), ("OnnxBackendSimpleModelTest", FAILING_MODELS)],
)
def test_only_the_listed_cases_fail(suites, suite, failing):
    errors = dict(failures(suites[suite]))
    assert not {name: error for name, error in errors.items() if name not in failing}
    assert errors.keys() == failing.keys()
    for name, reason in failing.items():
        assert ("refused" in reason) == ("in import_model" in errors[name]), errors[name]
