"""A backend that overrides one operation gets its work, whatever is fused or rewritten."""

from functools import wraps

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import kernport as kp
from kernport.backend import FALLBACK
from kernport.conformance import CASES, check_case
from kernport.routing import Route, current_route, routed
from kernport_graph import jit
from kernport_llm import Model
from kernport_onnx import InferenceSession
from tests.core.stand_in import StandIn
from tests.helpers import nmse, normal
from tests.plugins.llm.members import FAMILIES
from tests.plugins.llm.tiny import Tiny


def only(operation, takes=lambda call: True):
    """A backend of one method, which keeps the arguments of each call."""

    @wraps(plain := getattr(kp.Backend, operation))
    def method(self, *arguments, out=None):
        self.seen.append(arguments)
        return plain(self, *arguments, out=out)

    def declines(self, call):
        return None if takes(call) else "not this one"

    return type(
        "Only", (kp.Backend,), {"name": "only", "seen": [], "declines": declines, operation: method}
    )()


def ahead(backend, _):
    return kp.using(backend, *current_route().backends)


def pinned(backend, operation):
    return routed(Route(current_route().backends, named=False, pins={operation: backend}))


def frozen(*shape, seed=0):
    array = normal(*shape, seed=seed)
    array.flags.writeable = False
    return array


routes = pytest.mark.parametrize("route", [ahead, pinned])

A, B = kp.quantize(normal(16, 32), "f16"), kp.quantize(normal(16, 32, seed=1), "f32")
W, V, WIDE, BIAS = frozen(16, 32), frozen(16, 32, seed=1), frozen(24, 32), frozen(16)
FILTERS, PACKED = frozen(8, 8, 3, 3), kp.quantize(normal(8, 72), "f32")
ROWS, IMAGES, CHOICES = normal(5, 32), normal(1, 8, 8, 8), np.array([1, 0, 1, 1, 0])


def attend(x):
    return kp.gemm(kp.softmax(kp.gemm(x, x.T) * 0.25), x)


def normalize(x):
    return x / kp.sqrt(kp.mean(x * x, -1, keepdims=True) + 1e-5)


def convolve(x):
    return kp.max_pool2d(kp.conv2d(x, FILTERS, padding=1), 2)


#: The operation, the function, its argument, and how many calls of the operation it makes.
PROGRAMS = {
    "two products": ("linear", lambda x: kp.linear(x, A) * kp.linear(x, B), ROWS, 2),
    "shared_linear": ("linear", lambda x: kp.multiply(*kp.shared_linear(x, A, B)), ROWS, 2),
    "expert_linear": ("linear", lambda x: kp.expert_linear(x, CHOICES, B, B), ROWS, 2),
    "conv2d_nhwc": ("conv2d", lambda x: kp.conv2d_nhwc(x, PACKED, 3), IMAGES, 1),
    "pool2d_nhwc": ("pool2d", lambda x: kp.pool2d_nhwc(x, "mean", 2), IMAGES, 1),
    "a convolution": ("conv2d", convolve, IMAGES, 1),
    "pooling after one": ("pool2d", convolve, IMAGES, 1),
    "gemm by a constant": ("gemm", lambda x: kp.gemm(x, W.T), ROWS, 1),
    "an epilogue": ("elementwise", lambda x: kp.tanh(kp.linear(x, A)), ROWS, 1),
    "softmax in attention": ("softmax", attend, ROWS, 1),
    "gemm in attention": ("gemm", attend, ROWS, 2),
    "the mean in a norm": ("reduce", normalize, ROWS, 1),
    "rms_norm in layer_norm": (
        "rms_norm",
        lambda x: kp.rms_norm(x - kp.mean(x, -1, True)),
        ROWS,
        1,
    ),
    "a concat of results": ("concat", lambda x: kp.concat([kp.exp(x), kp.neg(x)]), ROWS, 1),
    "a cast in a chain": ("copy", lambda x: kp.exp(kp.cast(x, "f")), ROWS.astype("e"), 1),
}


@routes
@pytest.mark.parametrize(("operation", "function", "x", "count"), PROGRAMS.values(), ids=PROGRAMS)
def test_it_gets_its_calls_directly_and_under_jit(route, operation, function, x, count):
    wanted = function(x)
    for each in function, jit(function):
        with route(backend := only(operation), operation):
            for _ in range(3):
                backend.seen.clear()
                assert nmse(each(x), wanted) < 1e-10
                assert len(backend.seen) == count


@pytest.mark.parametrize(
    "takes",
    [
        lambda call: isinstance(call.arguments[1], np.ndarray),
        lambda call: call.arguments[2] is call.arguments[3] is None,
        lambda call: call.shape[-1] == 16,
    ],
    ids=["no Weights", "no epilogue", "one width"],
)
def test_no_call_is_rewritten_into_a_form_that_it_declines(takes):
    def function(x):
        return kp.linear(x, WIDE)[:, :16] * kp.relu(kp.linear(x, W) + BIAS) * kp.linear(x, V)

    with ahead(backend := only("linear", takes), "linear"):
        found = jit(function)(ROWS)
    assert nmse(found, function(ROWS)) < 1e-10
    assert sum(w.shape[0] for _, w, *_ in backend.seen) >= 32


def test_rewrites_that_leave_it_its_work_are_still_made():
    function = jit(lambda x: kp.tanh(normalize(x) @ W.T + BIAS))
    with ahead(only("linear"), "linear"):
        assert [call.operation for call in function.graph(ROWS).calls] == ["rms_norm", "linear"]


def test_a_fused_operation_goes_whole_to_a_backend_that_is_ahead_or_pinned():
    fused, plain = only("shared_linear"), only("linear")
    with kp.using(fused, plain):
        kp.shared_linear(ROWS, A, B)
    with routed(Route([plain], named=True, pins={"shared_linear": fused})):
        kp.shared_linear(ROWS, A, B)
    assert (len(fused.seen), len(plain.seen)) == (2, 0)


@pytest.mark.parametrize(
    ("fused", "part"),
    [
        ("shared_linear", "linear"),
        ("expert_linear", "linear"),
        ("conv2d_nhwc", "conv2d"),
        ("pool2d_nhwc", "pool2d"),
    ],
)
def test_decompositions_conform(fused, part):
    route = Route([backend := only(part)], named=True)

    @wraps(getattr(kp.Backend, fused))
    def method(_, *arguments, out=None):
        choice = route.choose(kp.Call(fused, arguments, out.shape, out.dtype, out))
        assert choice is not FALLBACK
        return getattr(choice, fused)(*arguments, out=out)

    whole = type("Whole", (kp.Backend,), {"name": "whole", fused: method})()
    outcomes = [check_case(whole, case) for case in CASES if case.function == fused]
    assert [each for each in outcomes if each.status != "passed"] == []
    assert backend.seen


def test_a_device_that_is_not_named_keeps_its_work_too(monkeypatch):
    backend, function = StandIn(), jit(lambda x: kp.relu(kp.conv2d(x, FILTERS)))
    route = Route(current_route().backends, named=False)
    monkeypatch.setattr("kernport.routing.backends", lambda: [backend])
    with routed(route):
        graphs = [function.graph(x) for x in (IMAGES, kp.to_device(IMAGES, backend.device))]
    assert [any(x.operation == "elementwise" for x in each.calls) for each in graphs] == [
        False,
        True,
    ]


def test_experts_stay_on_a_device_that_has_only_linear():
    with kp.using(backend := StandIn()):
        x, choices = (kp.to_device(each, backend.device) for each in (ROWS, CHOICES))
        assert kp.which("expert_linear", x, choices, B, B) == backend.name
        found = kp.expert_linear(x, choices, B, B)
    assert backend.device.bytes_read == CHOICES.nbytes
    assert nmse(found, kp.linear(ROWS, B)) < 1e-10


@pytest.mark.parametrize(
    ("operation", "operator", "x", "w"),
    [("gemm", "MatMul", ROWS, W.T), ("conv2d", "Conv", IMAGES, FILTERS)],
)
def test_it_gets_its_calls_in_an_onnx_model(operation, operator, x, w):
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
        for name, shape in [("x", x.shape), ("y", None)]
    ]
    node, constant = helper.make_node(operator, ["x", "w"], ["y"]), numpy_helper.from_array(w, "w")
    model = helper.make_model(helper.make_graph([node], "g", *ends, [constant])).SerializeToString()
    with ahead(backend := only(operation), operation):
        (found,) = InferenceSession(model).run(None, {"x": x})
    assert len(backend.seen) == 1
    assert nmse(found, InferenceSession(model).run(None, {"x": x})[0]) < 1e-10


@pytest.mark.parametrize("model", [Tiny(layers=1), FAMILIES["qwen3moe"]], ids=["llama", "experts"])
def test_linear_alone_gets_every_product_of_a_language_model(model, tmp_path):
    path, ids = model.write_gguf(tmp_path / "tiny.gguf", "f16"), [3, 1, 4, 1, 5]
    with kp.using(FALLBACK):
        wanted = Model.load(path).logits(ids)
    with kp.using(only("linear")), kp.profile() as profile:
        assert nmse(Model.load(path).logits(ids), wanted) < 1e-6
    assert {each.name for label, each, *_ in profile._entries if "linear" in label} == {"only"}
