import math

import numpy as np
import pytest

import kernport as kp
from kernport import Expression
from kernport_graph.passes.fusion import MAX_OPERANDS, fuse_elementwise
from tests.helpers import normal
from tests.plugins.graph.passes.checks import constant, operations, optimized

X, Y = normal(5, 8), normal(5, 8, seed=1)
FUSION = {"passes": [fuse_elementwise]}


def in_place(x, y):
    z = x * y
    z += 1
    z *= z
    return z


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: kp.tanh(x * y + 2) / (1 + y * y),
        lambda x, y: (z := x + y) * kp.exp(z),
        lambda x, y: (x * y[0]).reshape(5, 2, 4)[1:, 1] + 1,
        lambda x, y: kp.where(kp.minimum(x > 0, y > 0), x, 0),
        lambda x, y: (x > 0).astype(np.float32) + (y > 0).astype(np.float32),
        lambda x, y: (x * 10 + y).astype(np.int8),
        in_place,
    ],
)
def test_a_chain_becomes_one_call(function):
    assert operations(function, X, Y, **FUSION) == ["elementwise"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.astype(np.float16).astype(np.float32) - x,
        lambda x: (x * 10).astype(np.int32).astype(np.float32) + 1,
        lambda x: kp.add((x > 0) + (x > 1), np.float32(0)),
        lambda x: 1 / ((x > 0).astype(np.float32) * -1),
        lambda x: ((x * 40).astype(np.int8) * 3) * np.float32(0.5),
        lambda x: (x.astype(np.float64) + 1e9 - 1e9).astype(np.float32),
        lambda x: kp.reciprocal(kp.elementwise(Expression("where", Expression.input(0), 2, 3), x)),
    ],
)
@pytest.mark.parametrize("backend", ["fallback", "portable"])
def test_conversions_keep_their_meaning(function, backend):
    with kp.using(backend):
        optimized(function, X)


def test_work_is_not_repeated():
    assert len(operations(lambda x: x + kp.exp(x[0]), X, **FUSION)) == 2
    assert len(operations(lambda x: (z := kp.exp(x), z + 1), X, **FUSION)) == 2


def test_a_long_chain_is_cut_into_calls_that_backends_take():
    with kp.using("fallback"):
        calls = optimized(lambda x: sum((x * at for at in range(300)), x), X, **FUSION)
    assert len(calls) < 30
    assert max(len(call.operands) for call in calls) <= MAX_OPERANDS


def tanh_form(x, cube):
    return kp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * cube))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("gelu", lambda x: x * (kp.erf(x / math.sqrt(2)) + 1) * 0.5),
        ("gelu", lambda x: 0.5 * x * (1 + kp.erf(x * math.sqrt(0.5)))),
        ("gelu", lambda x: x * (0.5 + 0.5 * kp.erf(x / math.sqrt(2)))),
        ("gelu", lambda x: x * (1 + kp.erf(x / math.sqrt(2))) / 2),
        ("gelu_tanh", lambda x: 0.5 * x * (1 + tanh_form(x, x**3))),
        ("gelu_tanh", lambda x: x * (0.5 * (tanh_form(x, x * x * x) + 1))),
        ("silu", lambda x: kp.sigmoid(x) * x),
    ],
)
def test_activations_are_recognised(name, function):
    (call,) = optimized(function, X)
    assert call.arguments[0] is Expression(name, Expression.input(0))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (kp.erf(x / 1.41) + 1) * 0.5,
        lambda x: x * (kp.erf(x / math.sqrt(2)) + 2) * 0.5,
        lambda x: x * kp.sigmoid(1.702 * x),
    ],
)
def test_near_misses_are_not(function):
    (call,) = optimized(function, X)
    assert "elu" not in repr(call.arguments[0]).replace("silu", "elu")


@pytest.mark.parametrize("inputs", [64, 2048])
def test_a_dynamically_quantized_layer_is_one_pass_before_its_product_and_one_after(inputs):
    w = (constant(inputs, 16) * 20).astype(np.int8)
    sums, scales = w.sum(0, np.int32), constant(16)
    w.flags.writeable = sums.flags.writeable = False

    def layer(x, zero):
        unsigned = kp.cast(kp.clamp(kp.rint(x * 40) + 120, 0, 255), np.uint8)
        product = kp.gemm(kp.cast(kp.subtract(unsigned, 128), np.int8), w)
        return kp.cast(product - (kp.cast(zero, np.int32) - 128) * sums, np.float32) * scales

    calls = optimized(layer, normal(5, inputs), np.array(120, np.uint8), tolerance=0)
    large = [call for call in calls if len(call.shape) == 2]
    assert [call.operation for call in large] == ["elementwise", "linear", "elementwise"]
    assert large[1].arguments[1].format == "i8"


def test_integers_that_float32_cannot_hold_stay_integers():
    large = np.array([2**30 + 1], np.int32)
    optimized(lambda a, b: kp.cast(a - b, np.float32), large, large - 1, tolerance=0)
