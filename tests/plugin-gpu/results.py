"""Tests that execute kernels. test_interpreted.py runs them, and on a GPU `pytest` can directly."""

import re
from unittest.mock import patch

import numpy as np
import pytest

import kernport as kp
from kernport.conformance import CASES, check_case, reference
from kernport.conformance.cases import Case
from kernport.conformance.inputs import floats, given, integers, planted, weights
from kernport.routing import find_backend
from kernport_gpu import compiler
from kernport_gpu.coverage import FORMATS
from kernport_llm import Model
from tests.helpers import nmse, normal
from tests.hidden_keys import check_hidden_keys
from tests.plugins.llm.members import FAMILIES
from tests.plugins.llm.tiny import Tiny
from tests.run_time_numbers import NUMBERS, check_calls_with

#: The public functions that have no kernel.
LEFT_TO_THE_HOST = re.compile("conv|pool|quantize_rows|dot|^ger|nrm2|asum|iamax|axpy|scal")


@pytest.fixture
def gpu():
    return find_backend("gpu")


def on_gpu(*arrays):
    return [kp.to_device(np.asarray(each), "gpu") for each in arrays]


@pytest.mark.slow
@pytest.mark.parametrize("function", sorted({case.function for case in CASES}))
def test_the_backend_conforms(gpu, function):
    outcomes = {case: check_case(gpu, case) for case in CASES if case.function == function}
    assert {case: each.detail for case, each in outcomes.items() if each.status == "failed"} == {}
    if not LEFT_TO_THE_HOST.search(function):
        assert any(each.status == "passed" for each in outcomes.values())


def _paths_of_its_own():
    """What the suite's sizes do not reach on a GPU, and the options of language models."""
    for format in FORMATS:
        for rows in 1, 5:
            yield Case("linear", floats(rows, 256), weights(9, 256, format))
    yield Case("linear", floats(1, 9216), weights(3, 9216, "q4_0"), note="in several passes")
    x, w = floats(9, 1056), weights(70, 1056, "q4_0")
    yield Case("linear", x, w, floats(70), "gelu", floats(9, 70), note="split")
    huge = given(np.linspace(-4e6, 4e6, 64).reshape(2, 32), format="q8_0")
    yield Case("linear", floats(5, 32), huge, note="with weights past float16's range")
    yield Case("linear", floats(5, 32, scale=1e30), weights(3, 32, "f16"), note="on huge values")
    yield Case("linear", floats(5, 32, scale=1e-30), weights(3, 32, "q4_0"), note="on tiny values")
    yield Case("linear", floats(2, 5, 32, layout="rows"), weights(3, 32, "f16"), note="as a batch")
    yield Case("gemm", floats(1100, 8, dtype="float16"), floats(8, 70, dtype="float16"))
    cache, lengths = floats(2, 1, 800, 16, dtype="float16"), given([700, 0], "int32")
    options = {"causal": True, "lengths": lengths, "soft_cap": 5.0, "mask": floats(2, 1, 800)}
    for window in {}, {"window": 300}:
        yield Case("attention", floats(2, 2, 1, 16), cache, cache, **window, **options)
    yield Case("attention", floats(2, 1, 1, 16, scale=1e5), cache, cache, note="on huge queries")
    yield Case("layer_norm", floats(1, 9000), floats(9000), floats(9000))
    yield Case("argmax", planted(floats(20_000), np.s_[17_000::999], 9), note="split, with ties")
    yield Case("top_k", planted(integers(2, 200, stop=9, dtype="float32"), (1, 7), np.nan), 8)
    yield Case("scatter_rows", floats(200, 3), integers(200, start=-5, stop=5), out=floats(5, 3))
    bases, powers = given([[-2], [-1], [-0.0], [0], [3]]), given([-3, -0.5, 0, 2, 3, np.inf])
    yield Case("pow", bases, powers, note="at the limits")


@pytest.mark.parametrize("case", list(_paths_of_its_own()), ids=str)
def test_each_path_conforms(gpu, case):
    outcome = check_case(gpu, case)
    assert outcome.status == "passed", outcome.detail


@pytest.mark.parametrize("format", FORMATS)
def test_repacking_loses_nothing(format):
    w = weights(3, 512, format).draw_weights(np.random.default_rng(0))
    rows = kp.gather_rows(w, *on_gpu([0, 1, 2]))
    np.testing.assert_allclose(np.asarray(rows), kp.dequantize(w), rtol=0, atol=1e-7)


@pytest.mark.parametrize("seed", range(8))
def test_what_is_hidden_has_no_effect(seed):
    with kp.using("gpu"):
        check_hidden_keys(seed, 20, 90 if seed else 600, ("float32", "float16"))


def test_one_kernel_serves_every_number(gpu):
    with kp.using(gpu):
        check_calls_with(0.1)
        with patch.object(compiler, "build", side_effect=AssertionError):
            for s in NUMBERS:
                check_calls_with(s)


def test_small_values_keep_their_digits():
    x = np.float32([1e-20, -1e-6, 1e-3, 0.19, 0.21, -30])
    for function in kp.tanh, kp.softplus, kp.sigmoid:
        np.testing.assert_allclose(np.asarray(function(*on_gpu(x))), function(x), rtol=3e-6)


def test_a_constant_row_is_centred_exactly():
    assert not np.asarray(kp.layer_norm(*on_gpu(np.full((2, 896), 300, np.float32)))).any()


@pytest.mark.parametrize("name", ["l2_norm", "rms_norm", "layer_norm"])
@pytest.mark.parametrize(("scale", "mean"), [(5e37, 0), (1e-30, 0), (1, 1e5)])
def test_norms_of_rows_that_are_huge_tiny_or_far_from_zero(name, scale, mean):
    x = normal(2, 300) * np.float32(scale) + np.float32(mean)
    wanted = getattr(reference, name)(x.astype(float), eps=0)
    assert nmse(getattr(kp, name)(*on_gpu(x), eps=0), wanted) < 1e-10


def test_work_stays_where_its_data_is_and_what_the_gpu_lacks_goes_by_way_of_the_host(gpu):
    x, w = normal(2, 256), weights(3, 256, "q2_k").draw_weights(np.random.default_rng(0))
    (placed,) = on_gpu(x)
    assert kp.which("softmax", placed) == "gpu" != kp.which("softmax", x)
    assert kp.which("linear", placed, w) != "gpu"
    assert (y := kp.linear(placed, w)).device is gpu.device
    assert nmse(y, x @ kp.dequantize(w).T) < 1e-4
    with kp.using("gpu"):
        assert kp.which("softmax", x) == "gpu"
        assert nmse(kp.exp(x), np.exp(x)) < 1e-10


def test_a_bad_index_raises_once_when_the_result_is_read():
    table, indices = on_gpu(normal(3, 4), [1, 7])
    rows = kp.gather_rows(table, indices)
    with pytest.raises(kp.OutOfRange, match="7"):
        np.asarray(rows)
    np.testing.assert_array_equal(np.asarray(table), normal(3, 4))


SLOW_MODELS = [(name, "f16") for name in ("gemma3", "gpt2", "qwen3moe")]


@pytest.mark.parametrize(
    ("family", "format"),
    [("llama", "q4_0"), *(pytest.param(*each, marks=pytest.mark.slow) for each in SLOW_MODELS)],
)
def test_a_tiny_model_runs_on_the_gpu_alone(gpu, tmp_path, family, format):
    model = Tiny(layers=1) if family == "llama" else FAMILIES[family]
    path = model.write_gguf(tmp_path / "tiny.gguf", format)
    ids, options = [3, 1, 4, 1, 5, 9], {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
    with kp.using("fallback"):
        on_host = Model.load(path)
        logits, tokens = on_host.logits(ids), list(on_host.generate_ids(ids, **options))
    model = Model.load(path)
    assert (on_host.device, model.device) == (kp.HOST, gpu.device)
    with kp.profile() as profile:
        assert nmse(model.logits(ids), logits) < 1e-5
    assert {backend for _, backend, *_ in profile._entries} == {gpu}
    assert list(model.generate_ids(ids, **options)) == tokens
