"""Seeded shapes and strides against the fallback, beyond the conformance suite's fixed table."""

import gguf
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


@given(st.data(), npst.array_shapes(max_dims=4, max_side=13))
def test_reductions_and_norms(name, data, shape):
    x, axis = data.draw(strided(shape)), data.draw(st.integers(-len(shape), len(shape) - 1))
    x = x.transpose(data.draw(st.permutations(range(x.ndim))))
    axes = data.draw(st.none() | npst.valid_tuple_axes(x.ndim))
    with kp.using(name):
        for ours, theirs in (kp.max, np.max), (kp.min, np.min):
            np.testing.assert_array_equal(ours(x, axes), theirs(x, axes), strict=True)
        for ours, theirs in (kp.sum, np.sum), (kp.mean, np.mean):
            assert nmse(ours(x + 5, axes, True), theirs(x + 5, axes, float, None, True)) < 1e-10
        np.testing.assert_array_equal(kp.argmax(x, axis), x.argmax(axis), strict=True)
        k = data.draw(st.integers(0, x.shape[axis]))
        assert (kp.top_k(x, k, axis)[0] == -np.sort(-x, axis).take(range(k), axis)).all()
    for operation in "log_softmax", "l2_norm", "layer_norm":
        assert error(name, operation, x, axis=axis) < 1e-10


@given(
    st.data(),
    npst.mutually_broadcastable_shapes(signature="(m,k),(k,n)->(m,n)", max_dims=2, max_side=3),
    st.tuples(*[st.integers(1, 3) | st.integers(1, 90)] * 3),
)
def test_gemm(name, data, shapes, sizes):
    (m, k, n), stacks = sizes, [shape[:-2] for shape in shapes.input_shapes]
    a, b = (
        data.draw(strided(stack + shape) | strided(stack + shape[::-1]).map(np.matrix_transpose))
        for stack, shape in zip(stacks, [(m, k), (k, n)], strict=True)
    )
    assert error(name, "gemm", a + 1, b + 1) < 1e-10
    assert error(name, "gemm", a, b, normal(m, 1) + 9, 0.5, 2) < 1e-10
    assert error(name, "gemm", *((x * 40).astype(np.int8) for x in (a, b))) == 0


@given(st.data(), st.integers(1, 3), st.integers(1, 3), st.integers(1, 3))
def test_convolution_and_pooling(name, data, groups, channels, outputs):
    def pair(most, least=1):
        return data.draw(st.tuples(*[st.integers(least, most)] * 2))

    size, stride, dilation, padding = pair(4), pair(5), pair(3), (pair(3, 0), pair(3, 0))
    x = data.draw(strided((2, groups * channels, *pair(40, 10))))
    weight = data.draw(strided((groups * outputs, channels, *size)))
    assert error(name, "conv2d", x, weight, None, stride, padding, dilation, groups) < 1e-10
    padding = tuple(each // 2 for each in size)
    assert error(name, "max_pool2d", x, size, stride, padding) == 0
    assert error(name, "avg_pool2d", x, size, stride, padding, data.draw(st.booleans())) < 1e-10


@settings(max_examples=15)
@given(st.tuples(*[st.integers(22, 45)] * 2), st.integers(16, 35), st.integers(0, 2))
def test_winograd(name, size, channels, padding):
    x, weight = normal(2, channels, *size), normal(17, channels, 3, 3)
    assert 0 < error(name, "conv2d", x, weight, normal(17), padding=padding) < 1e-8


@pytest.mark.parametrize("format", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
def test_quantizing_gives_the_bytes_that_gguf_does(name, format):
    scales = np.float32(10) ** np.arange(-12, 4).repeat(50)[:, None]
    x = np.concatenate([normal(800, 256) * scales, (normal(800, 256) * 20).round() / 4]).astype("f")
    x[0], x[1], x[2, :64] = 0, 3, -1
    with kp.using(name):
        assert kp.which("quantize", x, format) == name
        found = kp.quantize(x, format).data
    assert (found == gguf.quantize(x, gguf.GGMLQuantizationType[format.upper()])).all()


def test_a_product_may_update_its_addend_in_place(name):
    with kp.using(name):
        for rows in 1, 3, 40:
            a, b, c = normal(rows, 50), normal(50, 70), normal(rows, 70)
            wanted = 2 * a.astype(float) @ b + 3 * c
            assert nmse(kp.gemm(a, b, alpha=2, beta=3, out=c), wanted) < 1e-10


@pytest.mark.slow
def test_arrays_past_two_to_the_31(name):
    x = np.ones(2**31 + 77, np.float16)
    x[-5] = 3
    with kp.using(name):
        assert (kp.argmax(x), kp.top_k(x, 1)[1][0]) == (2**31 + 72,) * 2
        assert kp.sum(x, out=np.empty((), np.float32)) == pytest.approx(x.size, rel=1e-6)
        assert kp.add(x, 1, out=x)[-6:-3].tolist() == [2, 4, 2]
        rows = kp.gemv(x[77:].reshape(-1, 1024), np.ones(1024, np.float32))
        assert rows[-2:].tolist() == [2048, 2050]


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
        found += (
            kp.sum(q),
            kp.gemm(x.T, x),
            kp.attention(q[:, :, :1], q, q),
            kp.conv2d(q, q[..., :3, :3]),
        )
        return [each.tobytes() for each in found]

    with kp.using(name):
        assert results(1) == results(2) == results(7) == results(64)


def test_what_has_no_kernel_is_declined_with_a_reason(name):
    backend = next(each for each in kp.backends() if each.name == name)
    wide = normal(1, 1, 2, 300)
    for operation, arguments, reason in [
        (kp.softmax, [np.ones(3)], "no kernel for float64"),
        (kp.linear, [normal(256), kp.quantize(normal(1, 256), "tq2_0")], "no kernel for tq2_0"),
        (kp.gather_rows, [normal(3, 3), np.uint8([1])], "no kernel for uint8 indices"),
        (kp.attention, [wide] * 3, "wider than 256"),
    ]:
        assert reason in backend.declines(kp.inspection.describe(operation, *arguments))


@given(
    st.data(),
    st.sampled_from([(3, 20, 1), (24, 40, 1), (18, 18, 18), (12, 36, 3), (300, 70, 1)]),
    st.tuples(*[st.integers(1, 3)] * 2) | st.just((3, 3)),
    st.sampled_from([1, 1, 2, (1, 3)]),
    st.sampled_from([1, 1, 2]),
    st.integers(0, 2),
)
def test_channels_last(name, data, widths, size, stride, dilation, padding):
    channels, outputs, groups = widths
    image = data.draw(st.tuples(st.integers(1, 2), st.integers(5, 19), st.integers(5, 19)))
    x = data.draw(strided((*image, channels)))
    filters = kp.quantize(normal(outputs, size[0] * size[1] * channels // groups), "f32")
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    assert error(name, "conv2d_nhwc", x, filters, size, groups=groups, **window) < 1e-8
    window = {"stride": stride, "padding": min(padding, min(size) - 1)}
    kind = data.draw(st.sampled_from(["max", "mean", "mean_inside"]))
    assert error(name, "pool2d_nhwc", x, kind, size, **window) < 1e-10


@given(
    st.data(),
    st.sampled_from(["int8", "uint8", "int16", "uint32", "int64"]),
    st.sampled_from(["add", "subtract", "multiply", "minimum", "less", "not_equal"]),
)
def test_integers_wrap_as_numpys_do(name, data, dtype, operation):
    x, y = (data.draw(npst.arrays(dtype, 37)) for _ in range(2))
    other = data.draw(st.sampled_from(["bool", "int8", "uint16", "int64", "float32"]))
    with kp.using(name):
        assert kp.which(operation, x, y) == kp.which("cast", x, other) == name
        np.testing.assert_array_equal(getattr(kp, operation)(x, y), getattr(np, operation)(x, y))
        np.testing.assert_array_equal(kp.cast(x, other), x.astype(other))
