from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import onnx
import pytest

import kernport as kp
from kernport_onnx import InferenceSession, SessionOptions, backend, importer
from tests.core.stand_in import StandIn
from tests.helpers import kernport, nmse, normal, python
from tests.plugins.onnx import written
from tests.plugins.onnx.written import assert_agrees, assert_close, model, reference, session

LAYER = """
layer (float[batch, 8] x, float[4] shift) => (float[batch, 4] y, int64[2] size) {
    product = MatMul(x, w)
    [shifted] sum = Add(product, shift)
    y = Relu(sum)
    size = Shape(y)
}"""
W, X, SHIFT = normal(8, 4), normal(3, 8), normal(4)
FEEDS = {"x": X, "shift": SHIFT}


@pytest.fixture
def layer():
    return session(LAYER, w=W)


@pytest.fixture
def path(tmp_path):
    onnx.save(model(LAYER, w=W), file := tmp_path / "layer.onnx")
    return file


def test_it_describes_inputs_and_outputs_as_onnxruntime_does(layer):
    described = [(x.name, x.type, x.shape) for x in layer.get_inputs() + layer.get_outputs()]
    assert described == [
        ("x", "tensor(float)", ["batch", 8]),
        ("shift", "tensor(float)", [4]),
        ("y", "tensor(float)", ["batch", 4]),
        ("size", "tensor(int64)", [2]),
    ]


def test_it_gives_the_outputs_that_are_named(layer):
    size, y = layer.run(["size", "y"], FEEDS)
    assert_close([y, size], [np.maximum(X @ W + SHIFT, 0), np.array([3, 4])])
    assert_close(layer.run(None, FEEDS), [y, size])


def test_results_are_the_callers_own():
    passing = session(
        "g (float[2] x) => (float[2] same, float[2] w) { same = Identity(x) }", w=W[0, :2]
    )
    for result in passing.run(None, {"x": (x := np.ones(2, np.float32))}):
        result[:] = 7
    assert_close(passing.run(None, {"x": x}), [np.ones(2, np.float32), W[0, :2]])


def test_feeds_may_be_lists_or_in_any_layout(layer):
    wanted = layer.run(None, FEEDS)
    for x in X.tolist(), np.asfortranarray(X), X.astype(">f4"), X.repeat(2, 1)[:, ::2]:
        assert_close(layer.run(None, FEEDS | {"x": x}), wanted)
    assert layer.run(["y"], FEEDS | {"x": X[:0]})[0].shape == (0, 4)


def test_an_input_with_an_initializer_may_be_fed():
    layer = session(LAYER, w=W, shift=SHIFT)
    assert [each.name for each in layer.get_inputs()] == ["x"]
    assert_close(layer.run(["y"], {"x": X}), [np.maximum(X @ W + SHIFT, 0)])
    assert_close(layer.run(["y"], {"x": X, "shift": 0 * SHIFT}), [np.maximum(X @ W, 0)])


@pytest.mark.parametrize(
    ("outputs", "feeds", "message"),
    [
        (None, {"x": X}, "input 'shift' is missing"),
        (None, FEEDS | {"shifts": SHIFT}, "unknown input 'shifts'; did you mean 'shift'"),
        (None, FEEDS | {"x": X.T}, r"input 'x' has shape \[8, 3\], but .* \['batch', 8\]"),
        (None, FEEDS | {"x": X[0]}, r"input 'x' has shape \[8\]"),
        (None, FEEDS | {"x": X.astype(float)}, r"input 'x' has dtype float64, .* tensor\(float\)"),
        (None, FEEDS | {"x": [[1], []]}, "input 'x'"),
        (None, FEEDS | {"x": "text"}, "input 'x'"),
        (["z"], FEEDS, "unknown output 'z'"),
        ("y", FEEDS, "a list of output names"),
    ],
)
def test_a_bad_call_is_named_and_the_next_is_right(layer, outputs, feeds, message):
    with pytest.raises(kp.KernportError, match=message):
        layer.run(outputs, feeds)
    assert nmse(layer.run(None, FEEDS)[0], np.maximum(X @ W + SHIFT, 0)) < 1e-10


def test_feeds_that_do_not_fit_each_other_name_the_node():
    adding = session("g (float[n] a, float[m] b) => (float[n] y) { [total] y = Add(a, b) }")
    with pytest.raises(kp.ShapeError, match=r"Add total: shapes .* do not broadcast"):
        adding.run(None, {"a": normal(2), "b": normal(3)})


@pytest.mark.parametrize("rows", [8, 2000])
def test_an_index_outside_its_table_names_the_node(rows, tmp_path):
    text = "g (int64[n] ids) => (float[n, 4] y) { [embed] y = Gather(table, ids) }"
    onnx.save(model(text, table=normal(rows, 4)), tmp_path / "m.onnx")
    with pytest.raises(kp.OutOfRange, match="Gather embed"):
        InferenceSession(tmp_path / "m.onnx").run(None, {"ids": [0, rows]})


def test_new_sizes_need_no_new_trace():
    text = """
    step (float[batch, length, 8] x, float[batch, past, 8] cache)
        => (float[batch, length, total] y) {
        zero = Constant<value_int = 0>()
        one = Constant<value_int = 1>()
        first = Constant<value_ints = [0]>()
        last = Constant<value_ints = [-1]>()
        keys = Concat<axis = 1>(cache, x)
        size = Shape(keys)
        total = Gather(size, one)
        places = Range(zero, total, one)
        ramp = Cast<to = 1>(places)
        turned = Transpose<perm = [0, 2, 1]>(keys)
        scores = MatMul(x, turned)
        start = Shape<end = 2>(x)
        narrow = Cast<to = 6>(start)
        wide = Cast<to = 7>(narrow)
        target = Concat<axis = 0>(wide, last)
        shaped = Reshape(scores, target)
        y = Add(shaped, ramp)
    }"""
    sizes = [(2, 3, 4), (5, 2, 9), (3, 7, 2), (2, 3, 40)]
    feeds = [{"x": normal(b, n, 8), "cache": normal(b, past, 8)} for b, n, past in sizes]
    with patch.object(importer, "evaluate", wraps=importer.evaluate) as traces:
        assert_agrees(reference, model(text), *feeds)
    assert traces.call_count == 1


@pytest.mark.parametrize(
    ("nodes", "traces"),
    [
        ("y = Div(x, real)", 1),
        ("places = Range(half, real, half)  y = Neg(places)", 3),
        ("places = Range(unit, real, unit)  y = Neg(places)", 1),
        ("less = Mul(real, half)  whole = Cast<to = 7>(less)  y = Range(zero, whole, one)", 3),
    ],
)
def test_a_size_that_becomes_a_float_is_data_unless_a_shape_needs_it(nodes, traces):
    text = f"g (float[n] x) => (float[m] y) {{ n = Size(x)  real = Cast<to = 1>(n)  {nodes} }}"
    numbers = {"half": np.float32(0.5), "unit": np.float32(1), "zero": 0, "one": 1}
    message = model(text, **{name: np.array(x) for name, x in numbers.items()})
    with patch.object(importer, "evaluate", wraps=importer.evaluate) as spy:
        ours = assert_agrees(reference, message, *({"x": normal(n)} for n in (4, 7, 9)))
    assert spy.call_count == traces
    assert not written.reference_operators(ours, {"x": normal(4)})


def test_threads_share_a_session(layer):
    def error(batch):
        x = normal(batch, 8)
        return nmse(layer.run(None, FEEDS | {"x": x})[0], np.maximum(x @ W + SHIFT, 0))

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(error, [*range(1, 9)] * 4)) < 1e-10


def test_options_and_providers(path, restore_threads):
    options = SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = 3, 99
    InferenceSession(path, options, [("CUDAExecutionProvider", {}), "CPUExecutionProvider"])
    assert kp.get_threads() == 3
    plain = InferenceSession(str(path), providers=["fallback"])
    assert {name for _, name in written.profile_of(plain, FEEDS)} == {"fallback"}
    with pytest.raises(kp.Unsupported, match="unknown backend 'falback'"):
        InferenceSession(path, providers=["falback"])


def test_a_program_for_onnxruntime_changes_one_import():
    def program(ort, source):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        ort.set_default_logger_severity(3)
        providers = ort.get_available_providers()[-1:]
        loaded = ort.InferenceSession(source, sess_options=options, providers=providers)
        (size,) = loaded.run(["size"], FEEDS, ort.RunOptions())
        about = loaded.get_modelmeta()
        return [*size], loaded.get_providers(), about.graph_name, about.custom_metadata_map

    onnx.helper.set_model_props(message := model(LAYER, w=W), {"names": "{0: 'cat'}"})
    ours, theirs = map(pytest.importorskip, ["kernport_onnx", "onnxruntime"])
    assert program(ours, source := message.SerializeToString()) == program(theirs, source)


def test_a_provider_with_a_device_keeps_the_model_there(path):
    elsewhere = InferenceSession(path, providers=[accelerator := StandIn()])
    assert_close(elsewhere.run(["y"], FEEDS), [np.maximum(X @ W + SHIFT, 0)])
    assert {name for _, name in written.profile_of(elsewhere, FEEDS)} == {accelerator.name}


def test_the_backend_runs_models_and_nodes():
    assert_close(backend.run_model(model(LAYER, w=W), [X, SHIFT]).size, np.array([3, 4]))
    (y,) = backend.run_node(onnx.helper.make_node("Sub", ["a", "b"], ["y"]), [X, X[0]])
    assert_close(y, X - X[0])
    assert not backend.supports_device("CUDA")


def test_an_ordinary_model_needs_neither_onnx_nor_its_dtypes(path):
    python(f"""
        import sys, kernport_onnx
        feeds = dict(x=np.ones((1, 8), "f"), shift=np.ones(4, "f"))
        kernport_onnx.InferenceSession({str(path)!r}, providers=["fallback"]).run(None, feeds)
        assert not {{"onnx", "ml_dtypes"}} & sys.modules.keys()
        import onnx
        assert kernport_onnx.messages.pb.ModelProto is onnx.onnx_ml_pb2.ModelProto
    """)


def test_the_run_command_reads_and_writes_arrays(path, tmp_path):
    np.save(tmp_path / "shift.npy", SHIFT)
    np.save(tmp_path / "x.npy", X)
    inputs = (f"--input={name}={tmp_path / name}.npy" for name in FEEDS)
    done = kernport("onnx", "run", path, *inputs, "-o", tmp_path / "out.npz")
    assert "[3, 4]" in done.stdout
    with np.load(tmp_path / "out.npz") as saved:
        assert_close(saved["y"], np.maximum(X @ W + SHIFT, 0))
    assert "[5, 4]" in kernport("onnx", "run", path, "--dim", "batch=5").stdout
    failed = kernport("onnx", "run", path, "--dim", "bach=5", check=False)
    assert failed.stderr == "kernport: unknown dimension 'bach'; did you mean 'batch'?\n"


@pytest.mark.slow
def test_the_profile_command_shows_what_the_reference_ran(tmp_path):
    text = "g (float[4] x) => (float[4] y) { bent = Atan(x)  y = Exp(bent) }"
    onnx.save(model(text), tmp_path / "m.onnx")
    table = kernport("onnx", "profile", tmp_path / "m.onnx").stdout
    assert "onnx.reference Atan" in table
    assert "elementwise" in table
