import gc
import mmap
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import kernport as kp
from kernport_graph import jit
from kernport_graph.passes.products import finish_products
from kernport_graph.passes.weights import weights_of
from tests.helpers import nmse, normal
from tests.plugins.graph.passes.checks import constant, frozen, operations, optimized

X, IMAGES = normal(2, 5, 16), normal(2, 3, 6, 6)
W, BIAS, FILTERS = constant(16, 16), constant(16), constant(4, 3, 3, 3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: kp.relu(BIAS + kp.gemm(x, W)) + x,
        lambda x: x + kp.gemm(x.reshape(10, 16), W, BIAS).reshape(x.shape),
        lambda x: (kp.linear(x, W, BIAS) - BIAS[::-1]) * BIAS + 1,
        lambda x: kp.clamp(kp.gemm(x, W) * 0.25, -1, 1),
    ],
)
def test_a_layer_is_one_product_by_packed_weights(function):
    (call,) = optimized(function, X)
    assert (call.operation, call.arguments[1].format) == ("linear", "f32")


@pytest.mark.parametrize("part", [np.s_[0, 0, :1], np.s_[:, -1]])
def test_a_sum_with_part_of_a_product_stays_a_call_of_its_own(part):
    assert operations(lambda x: x[part] + kp.linear(x, W)[part], X) == ["linear", "elementwise"]


def test_a_product_of_two_variables_takes_a_scale_and_an_addend():
    function = lambda x: (kp.gemm(x, x.swapaxes(1, 2)) * 0.5 + x[..., :5]) / 3  # noqa: E731
    assert operations(function, X, passes=[finish_products]) == ["gemm"]


def test_a_batch_norm_and_an_activation_join_a_convolution():
    mean, deviation, gain, shift = (constant(4, 1, 1, seed=seed) for seed in range(4))

    def function(x):
        return kp.relu((kp.conv2d(x, FILTERS, BIAS[:4]) - mean) / deviation * gain + shift)

    assert operations(function, IMAGES) == ["conv2d"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: kp.conv2d(x, FILTERS) + BIAS[:4],
        lambda x: kp.conv2d(x, FILTERS, activation="relu") * BIAS[:4, None, None],
        lambda x: kp.conv2d(x, FILTERS) / frozen(np.zeros((4, 1, 1), np.float32)),
        lambda x: (y := kp.conv2d(x, FILTERS), kp.relu(y)),
    ],
)
def test_what_cannot_join_does_not(function):
    assert operations(function, IMAGES, passes=[finish_products]) == ["conv2d", "elementwise"]


def test_weights_are_never_narrowed():
    wide, half = constant(16, 16, dtype=np.float64), constant(16, 16, dtype=np.float16)
    (call,) = optimized(lambda x: kp.gemm(x, wide), X, tolerance=1e-28)
    assert call.arguments[1].dtype == np.float64
    product, _ = optimized(lambda x: kp.gemm(x, half) * BIAS, X)
    np.testing.assert_array_equal(kp.dequantize(product.arguments[1]), half.T)


def test_products_of_one_input_are_shared():
    others = constant(16, 7), constant(16, 16, seed=2)

    def function(x):
        q, k, v = kp.gemm(x, W) + BIAS, kp.gemm(x, others[0]), kp.gemm(x, others[1]) - BIAS
        return kp.softmax(q), kp.softmax(k), kp.softmax(v)

    assert operations(function, X).count("linear") == 1


def test_so_are_those_by_given_weights():
    gate, up = kp.quantize(W, "f16"), kp.quantize(W.T, "f32")
    function = lambda x: kp.swiglu(kp.linear(x, gate), kp.linear(x, up))  # noqa: E731
    assert operations(function, X) == ["shared_linear", "elementwise"]


def test_all_traces_of_a_function_share_their_weights():
    fast = jit(lambda x: kp.gemm(x, kp.exp(W)) * BIAS)
    (first,), (second,) = (fast.graph(x).calls for x in (X, X[0]))
    assert first.arguments[1] is second.arguments[1]


def test_gathered_weights_are_the_matrices_one_below_another():
    matrices = constant(70, 40_000).T, constant(3, 140)[:, ::2]
    weights = pickle.loads(pickle.dumps(weights_of(*matrices)))
    np.testing.assert_array_equal(kp.dequantize(weights), np.concatenate(matrices))


def resident_bytes(path):
    lines = Path("/proc/self/smaps").read_text().split(str(path))[1].splitlines()
    return 1024 * int(next(line for line in lines if line.startswith("Rss:")).split()[1])


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="reads Linux's memory map")
def test_a_mapped_matrix_is_held_only_in_its_packed_form(tmp_path):
    (matrix := normal(1024, 2048)).tofile(path := tmp_path / "matrix")
    with path.open("rb") as file:
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.float32)
    x, layer = normal(2, 1024), lambda x: kp.gemm(x, mapped.reshape(1024, 2048))
    with kp.using("portable"):
        jit(layer)(x)  # Compiles the kernels.
        tracemalloc.start()
        result = (fast := jit(layer))(x)
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert nmse(result, x @ matrix) < 1e-10
        np.testing.assert_array_equal(fast(x), result)
    assert held + resident_bytes(path) < 1.25 * matrix.nbytes
