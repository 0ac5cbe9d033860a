import mmap
import sys

import numpy as np
import onnx
import pytest

import kernport as kp
from kernport.ownership import bases
from kernport_onnx import InferenceSession
from kernport_onnx.importer import import_model
from tests.helpers import nmse, normal, symlink
from tests.plugins.onnx.written import assert_close, model, session

EMBED = """
g (int64[n] ids) => (float[n, 96] y) {
    rows = Gather(table, ids)
    product = MatMul(rows, w)
    y = Add(product, bias)
}"""
WEIGHTS = {"table": normal(4100, 64), "w": normal(64, 96), "bias": normal(96)}
IDS = np.array([3, 99, 0, -1])
WANTED = WEIGHTS["table"][IDS] @ WEIGHTS["w"] + WEIGHTS["bias"]


def error_of(source):
    return nmse(InferenceSession(source).run(None, {"ids": IDS})[0], WANTED)


def save_apart(folder, **changes):
    """With its weights in a file of their own, and then other claims about where they are."""
    folder.mkdir(exist_ok=True)
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(message := model(EMBED, **WEIGHTS), path := folder / "m.onnx", **options)
    for entry in (entry for tensor in message.graph.initializer for entry in tensor.external_data):
        entry.value = str(changes.get(entry.key, entry.value))
    path.write_bytes(message.SerializeToString())
    return path


@pytest.mark.parametrize("shift", range(4))
def test_weights_stay_in_their_file_however_they_are_aligned(tmp_path, shift):
    message = model(EMBED, **WEIGHTS)
    message.producer_name = "x" * (1 + shift)
    onnx.save(message, path := tmp_path / "m.onnx")
    *_, owner = bases(import_model(path).block.constants["w"])
    assert isinstance(owner, mmap.mmap)
    assert max(map(error_of, (path, path.read_bytes(), message))) < 1e-10


@pytest.mark.skipif(sys.platform == "win32", reason="Windows protects a mapped file")
def test_a_file_may_be_replaced_but_one_that_is_overwritten_is_not_read(tmp_path):
    onnx.save(model(EMBED, **WEIGHTS), path := tmp_path / "m.onnx")
    replaced = InferenceSession(path)
    path.unlink()
    onnx.save(model(EMBED, **WEIGHTS), path)
    overwritten = InferenceSession(path)
    path.write_bytes(b"")
    assert nmse(replaced.run(None, {"ids": IDS})[0], WANTED) < 1e-10
    with pytest.raises(kp.FileError, match=r"m\.onnx was overwritten"):
        overwritten.run(None, {"ids": IDS})


def test_tensors_may_be_numbers_sparse_or_constant_nodes():
    message = model(EMBED)
    table, w, bias = WEIGHTS.values()
    graph, helper, tensor = message.graph, onnx.helper, onnx.numpy_helper.from_array
    graph.initializer.append(
        helper.make_tensor("table", onnx.TensorProto.FLOAT, table.shape, table.flat)
    )
    places = tensor(np.argwhere(w), "places")
    graph.sparse_initializer.append(
        helper.make_sparse_tensor(tensor(w.ravel(), "w"), places, w.shape)
    )
    graph.node.append(helper.make_node("Constant", [], ["bias"], value_floats=bias.tolist()))
    assert error_of(message) < 1e-10


def test_nodes_may_be_out_of_order():
    (message := model(EMBED, **WEIGHTS)).graph.node.reverse()
    assert error_of(message) < 1e-10


def test_external_data(tmp_path):
    path = save_apart(tmp_path)
    assert error_of(path) < 1e-10
    with pytest.raises(kp.FileError, match=r"'table': .*weights.bin.* by its path"):
        InferenceSession(path.read_bytes())
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(kp.FileError, match=r"'table': cannot read .*weights.bin"):
        InferenceSession(path)


def test_a_hub_snapshot_links_both_files_into_one_folder(tmp_path):
    save_apart(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in "m.onnx", "weights.bin":
        symlink(tmp_path / "snapshot" / name, tmp_path / "blobs" / name)
    assert error_of(tmp_path / "snapshot/m.onnx") < 1e-10


@pytest.mark.parametrize("location", ["../other/weights.bin", "{other}", "link", "..\\x", "C:x"])
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    other = save_apart(tmp_path / "other").with_name("weights.bin")
    path = save_apart(tmp_path / "model", location=location.format(other=other))
    if location == "link":
        symlink(path.with_name("link"), other)
    with pytest.raises(kp.FormatError, match=r"'table': .* outside the model's folder"):
        InferenceSession(path)


@pytest.mark.parametrize(
    "claim", [{"offset": -4}, {"offset": 1 << 40}, {"length": 8}, {"length": "x"}]
)
def test_external_data_that_is_not_where_it_is_said_to_be(tmp_path, claim):
    with pytest.raises(kp.FormatError, match="tensor 'table'"):
        InferenceSession(save_apart(tmp_path, **claim))


def test_what_is_no_model_is_refused(tmp_path):
    for source, error in (
        (tmp_path / "none.onnx", kp.FileError),
        (tmp_path, kp.FileError),
        (7, kp.DTypeError),
    ):
        with pytest.raises(error):
            InferenceSession(source)
    for contents in b"", b"version https://git-lfs.github.com/spec/v1\n", b"<html>", bytes(64):
        (tmp_path / "m.onnx").write_bytes(contents)
        with pytest.raises(kp.FormatError, match=r"m\.onnx is"):
            InferenceSession(tmp_path / "m.onnx")


def test_a_file_that_is_cut_short_is_refused():
    (message := model(EMBED, **WEIGHTS)).opset_import.pop()
    data = message.SerializeToString()
    for length in [*range(200), *range(200, len(data), 9973), *range(len(data) - 200, len(data))]:
        with pytest.raises(kp.FormatError):
            InferenceSession(data[:length])


def test_a_changed_byte_gives_a_result_or_one_of_our_errors():
    text = """
    g (float[1, 2, 5, 5] x) => (float[1, n] y) {
        shape = Constant<value = int64[2] {0, -1}>()
        seen = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w)
        pooled = MaxPool<kernel_shape = [2, 2]>(seen)
        flat = Reshape(pooled, shape)
        y = Softmax<axis = 1>(flat)
    }"""
    data, refused = model(text, w=normal(1, 2, 1, 1)).SerializeToString(), 0
    for at, flip in ((at, flip) for at in range(len(data)) for flip in (1, 0x82)):
        changed = data[:at] + bytes([data[at] ^ flip]) + data[at + 1 :]
        try:
            InferenceSession(changed, providers=["fallback"]).run(None, {"x": normal(1, 2, 5, 5)})
        except kp.KernportError:
            refused += 1
    assert refused > len(data)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("[odd] y = Frobnicate(x)", "Frobnicate odd: unknown operator"),
        ("[odd] y = mine.Relu(x)", "mine.Relu odd: unknown operator"),
        ("[odd] y = theirs.Relu(x)", "theirs.Relu odd: the model imports no opset"),
        ("[odd] y = Relu(z)", "Relu odd: nothing makes its input 'z'"),
        ("z = Relu(x)", "nothing makes the output 'y'"),
        ("y = Relu(z)  z = Relu(y)", "Relu .: it depends on its own output"),
        ("[odd] y = Concat(x, x)", "Concat odd: .*axis"),
        ("[odd] y = Softmax<axis = 3>(x)", "Softmax odd: .* no axis 3"),
        ("[odd] y, z = Relu(x)", "Relu odd: it lists 2 outputs"),
        ("[odd] y = Det(x)", "Det odd: onnx.reference failed"),
    ],
)
def test_a_bad_node_is_named(nodes, message):
    with pytest.raises(kp.KernportError, match=message):
        session(f"g (float[2] x) => (float[2] y) {{ {nodes} }}").run(None, {"x": normal(2)})


def test_an_opset_below_7_runs_or_is_refused_by_name():
    text = """
    g (float[2, 3] x, float[2] z) => (float[2, 3] y) { y = Add<broadcast = 1, axis = 0>(x, z) }"""
    x, z = normal(2, 3), normal(2)
    assert_close(session(text, 6).run(None, {"x": x, "z": z}), [x + z[:, None]])
    with pytest.raises(kp.Unsupported, match="opset 1 cannot be converted"):
        session("g (float[2] x) => (float[2] y) { y = Pad<paddings = [0, 0]>(x) }", 1)
    with pytest.raises(kp.Unsupported, match="opset 999"):
        session(text, 999)


def test_a_models_own_functions_are_inlined():
    text = """
    g (float[2] x) => (float[2] y) { y = mine.Leak<slope = 0.5>(x) }
    <domain: "mine", opset_import: ["": 21]>
    Leak<slope>(x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }"""
    assert_close(session(text).run(None, {"x": [-2.0, 2.0]}), [np.float32([-1, 2])])
