"""Right values on corners where the reference, or a plain reading of a node, gives others."""

import numpy as np
import pytest
from onnx import TensorProto

import kernport as kp
from tests.helpers import normal
from tests.plugins.onnx.generated.comparison import assert_same
from tests.plugins.onnx.written import session

LARGEST = np.finfo(np.float32).max
ROW = np.arange(5, dtype=np.float32)


def text(*words):
    return np.array(words, object)


def check(node, wanted, opset=21, **inputs):
    """With the inputs as constants, and as data."""
    inputs = {name: np.asarray(x) for name, x in inputs.items()}
    names = {"float32": "float", "float64": "double", "object": "string"}
    declared = ", ".join(
        f"{names.get(x.dtype.name, x.dtype)}[] {name}" for name, x in inputs.items()
    )
    fixed = session(f"g () => (float[] y) {{ y = {node} }}", opset, **inputs)
    fed = session(f"g ({declared}) => (float[] y) {{ y = {node} }}", opset)
    with kp.using("fallback"):
        assert_same(fixed.run(None, {}) + fed.run(None, inputs), [wanted, wanted])


@pytest.mark.parametrize(
    ("start", "end", "wanted"),
    [
        (-9, -(2**63), [0]),
        (-6, -7, [0]),
        (9, -9, [4, 3, 2, 1, 0]),
        (3, -1, []),
        (3, 99, []),
        (3, 2**63 - 1, [3, 2, 1, 0]),
        (3, 2**31 - 1, [3, 2, 1, 0]),
    ],
)
def test_a_backward_slice(start, end, wanted):
    node = "Slice(x, start, end, axis, step)"
    check(node, np.float32(wanted), x=ROW, start=[start], end=[end], axis=[0], step=[-1])


@pytest.mark.parametrize("to", [TensorProto.INT4, TensorProto.INT2])
def test_a_cast_to_less_than_a_byte_rounds(to):
    node = f"Identity(z)  q = Cast<to = {to}>(x)  z = Cast<to = 1>(q)"
    check(node, np.float32([1, 0, -2, -1]), 25, x=np.float32([0.7, 0.5, -1.5, -0.6]))


def test_a_pad_may_crop_more_than_there_is():
    check("Pad(x, pads)", np.float32([0, 0]), x=ROW, pads=[4, -7])
    check('Pad<mode = "reflect">(x, pads)', np.float32([2, 3, 4, 3, 2]), x=ROW, pads=[-2, 2])


def test_an_empty_batch_is_reshaped():
    empty = np.zeros((0, 6), np.float32)
    check("Reshape(x, shape)", empty.reshape(0, 2, 3), x=empty, shape=[0, 2, -1])


def test_a_missing_bound_is_the_last_finite_number():
    check("Clip(x, low)", np.float32([0, LARGEST]), x=np.float32([-1, np.inf]), low=np.float32(0))


def test_old_attributes_take_the_inputs_dtype():
    check("Clip<max = 2.0>(x)", np.float16([1, 2]), 9, x=np.float16([1, 3]))


def test_quantizing_saturates_in_any_precision():
    x, scale = np.float16([60000, -60000]), np.float16(0.5)
    check("QuantizeLinear(x, scale, zero)", np.int8([127, -128]), x=x, scale=scale, zero=np.int8(0))


def test_numbers_as_text():
    check(f"Cast<to = {TensorProto.STRING}>(x)", text("2", "-INF"), x=np.float32([2, -np.inf]))
    check(f"Cast<to = {TensorProto.INT64}>(x)", np.array([2**53 + 1]), x=text(str(2**53 + 1)))


def test_patterns_are_re2s():
    check(r'RegexFullMatch<pattern = "\\w">(x)', np.array([True, False]), x=text("e", "é"))


def test_normalizing_leaves_accents_and_spaces():
    node = 'StringNormalizer<stopwords = ["A"], case_change_action = "UPPER">(x)'
    check(node, text("É", "A B"), x=text("é", "a", "a b"))


@pytest.mark.parametrize(
    "node",
    [
        "RandomUniformLike<seed = 1.0>(x)",
        "Bernoulli<seed = 1.0>(x)",
        'Dropout<seed = 0>(x, "", training)',
    ],
)
def test_a_seed_starts_a_stream(node):
    graph, halves = f"g () => (float[64] y) {{ y = {node} }}", np.full(64, 0.5, np.float32)
    first, second = (session(graph, x=halves, training=np.array(True)) for _ in range(2))
    draws = [each.run(None, {})[0] for each in (first, first, second)]
    assert (draws[0] != draws[1]).any()
    assert (draws[0] == draws[2]).all()


def test_bernoulli_gives_one_with_its_probability():
    check("Bernoulli(x)", np.float32([0, 1] * 9), x=np.float32([0, 1] * 9))


def test_dropout_in_training_draws_anew_from_constants():
    graph = "g () => (float[n] y, bool[n] kept) { y, kept = Dropout(x, ratio, training) }"
    constants = {"x": np.ones(1000, "f"), "ratio": np.array(0.75, "f"), "training": np.array(True)}
    dropping = session(graph, **constants)
    (y, kept), (other, _) = dropping.run(None, {}), dropping.run(None, {})
    assert_same(y, kept * np.float32(4))
    assert 150 < kept.sum() < 350
    assert (y != other).any()


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ('RegexFullMatch<pattern = "(?=a)">(x)', "its pattern is invalid"),
        ("Softmax<axes = 1>(x)", "unknown attribute 'axes'; did you mean 'axis'"),
        ("BitShift(x, x)", "onnx.reference cannot run it: .*direction"),
    ],
)
def test_a_node_that_cannot_run_is_refused_when_the_model_loads(node, message):
    with pytest.raises(kp.KernportError, match=f"odd: {message}"):
        session(f"g (float[2] x) => (float[2] y) {{ [odd] y = {node} }}")


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("turned = Transpose(x)  y = Add(x, turned)", r"shapes \(2, 3\) and \(3, 2\)"),
        ("twice = Concat<axis = 0>(x, x)  y = Reshape(twice, five)", r"\(4, 3\) into \(5,\)"),
        ("y = Split<axis = 1>(x, five)", r"cannot split 3 into \[5\]"),
        ("found = NonZero(x)  y = Reshape(found, five)", r"\(2, 6\) into \(5,\)"),
    ],
)
def test_an_error_gives_sizes_as_numbers(nodes, message):
    faulty = session(f"g (float[n, m] x) => (float[] y) {{ {nodes} }}", five=np.array([5]))
    with pytest.raises(kp.ShapeError, match=message):
        faulty.run(None, {"x": normal(2, 3)})
