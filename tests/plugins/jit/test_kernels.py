"""Seeded shapes and strides against the fallback, beyond the conformance suite's fixed table."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import kernport as kp
from tests.helpers import backend_names, nmse, normal

NATIVE = backend_names()[:-1]

pytestmark = pytest.mark.parametrize("name", NATIVE)


def error(name, operation, *arguments, **options):
    with kp.using(name):
        assert kp.which(operation, *arguments, **options) == name
        found = getattr(kp, operation)(*arguments, **options)
    with kp.using("fallback"):
        return nmse(found, getattr(kp, operation)(*arguments, **options))


@st.composite
def strided(draw, shape):
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    room = normal(
        *(size * abs(step) for size, step in zip(shape, steps, strict=True)),
        seed=draw(st.integers(0, 9)),
    )
    return room[(*(slice(None, None, step) for step in steps), ...)]


@given(st.data(), npst.mutually_broadcastable_shapes(num_shapes=2, max_dims=5, max_side=11))
def test_elementwise(name, data, shapes):
    x, y = (data.draw(strided(shape)) for shape in shapes.input_shapes)
    assert error(name, "swiglu", x, y) < 1e-10


@given(st.data(), npst.array_shapes(max_dims=3, max_side=45))
def test_row_operations(name, data, shape):
    x = data.draw(strided(shape))
    assert error(name, "softmax", x, data.draw(st.integers(0, x.ndim - 1))) < 1e-10
    assert error(name, "rms_norm", x, data.draw(strided(shape[-1:]))) < 1e-10
    if pairs := data.draw(st.integers(0, shape[-1] // 2)):
        cos, sin = (data.draw(strided((*shape[-2:-1], pairs))) for _ in range(2))
        assert error(name, "rope", x, cos, sin, data.draw(st.booleans())) < 1e-10


@given(
    st.data(),
    st.integers(1, 6) | st.integers(1, 300),
    st.integers(64, 200),
    st.integers(2, 40),
    st.sampled_from(["q4_0", "q8_0", "f32", "f16", "bf16", None]),
)
def test_linear(name, data, rows, outputs, blocks, format):
    quantized = format in ("q4_0", "q8_0")
    inputs = blocks * (32 if quantized else 17)
    x, w = data.draw(strided((rows, inputs))), data.draw(strided((outputs, inputs)))
    limit = 1e-4 if quantized else 1e-10
    assert error(name, "linear", x, kp.quantize(w, format) if format else w) < limit


@settings(max_examples=60)
@given(st.data(), st.integers(1, 110), st.integers(1, 300), st.integers(1, 5), st.booleans())
def test_attention(name, data, tokens, keys, group, causal):
    width, value_width = data.draw(st.integers(1, 130)), data.draw(st.integers(1, 130))
    q = data.draw(strided((2, 2 * group, tokens, width)))
    k, v = data.draw(strided((2, 2, keys, width))), data.draw(strided((2, 2, keys, value_width)))
    lengths = np.array([keys, data.draw(st.integers(0, keys))])
    assert error(name, "attention", q, k, v, causal, lengths=lengths) < 1e-10


def test_the_extreme_bytes_of_q8_0_sum_exactly(name):
    blocks = np.empty((2, 8, 34), np.int8)
    blocks[..., :2] = np.float16([1]).view(np.int8)
    blocks[0, :, 2:], blocks[1, :, 2:] = 127, -128
    w = kp.Weights("q8_0", (2, 256), blocks)
    with kp.using(name):
        for rows in 1, 9:
            for x in 127, -127:
                found = kp.linear(np.full((rows, 256), x, np.float32), w)
                assert found.tolist() == [[256 * x * 127, 256 * x * -128]] * rows


def test_results_do_not_depend_on_the_number_of_threads(name, restore_threads):
    x, w, q = normal(150, 512), kp.quantize(normal(1000, 512), "q4_0"), normal(1, 4, 200, 64)

    def results(threads):
        kp.set_threads(threads)
        found = kp.linear(x, w), kp.linear(x[0], w), kp.softmax(x), kp.attention(q, q, q, True)
        return [each.tobytes() for each in found]

    with kp.using(name):
        assert results(1) == results(2) == results(7) == results(64)


def test_what_has_no_kernel_is_declined_with_a_reason(name):
    backend = next(each for each in kp.backends() if each.name == name)
    wide = normal(1, 1, 2, 300)
    for operation, arguments, reason in [
        (kp.softmax, [np.ones(3)], "no kernel for float64"),
        (kp.linear, [normal(32), kp.quantize(normal(1, 32), "q5_1")], "no kernel for q5_1"),
        (kp.gather_rows, [normal(3, 3), np.uint8([1])], "no kernel for uint8 indices"),
        (kp.attention, [wide] * 3, "wider than 256"),
    ]:
        assert reason in backend.declines(kp.inspection.describe(operation, *arguments))
