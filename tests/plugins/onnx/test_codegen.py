import re
import shutil
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import kernport as kp
from kernport.export import targets
from kernport_onnx.codegen.model import export_model
from kernport_onnx.codegen.program import FILES
from tests.helpers import kernport, nmse, normal, run
from tests.plugins.onnx.exported import (
    STRICT,
    build,
    export_function,
    require_compiler,
    results,
    run_main,
    sampler,
)

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
TOKENS = np.array([[3, 1, 4], [1, 5, 9]])


def model(nodes, inputs, outputs, **constants):
    """Inputs and outputs map names to an element type and a shape."""
    values = (
        [helper.make_tensor_value_info(name, *kind) for name, kind in each.items()]
        for each in (inputs, outputs)
    )
    initializers = [numpy_helper.from_array(x, name) for name, x in constants.items()]
    graph = helper.make_graph(nodes, "graph", *values, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def embedder(seed=0):
    nodes = [
        helper.make_node("Gather", ["table", "tokens"], ["x"], name="look-up"),
        helper.make_node("MatMul", ["x", "w"], ["y"]),
    ]
    return model(
        nodes,
        {"tokens": (INT64, ["batch", None])},
        {"y": (FLOAT, ["batch", None, 24])},
        table=normal(10, 16),
        w=normal(16, 24, seed=seed),
    )


def export_embedder(folder, seed=0, **options):
    return export_model(embedder(seed), folder, dimensions={"batch": 2, "tokens.1": 3}, **options)


def unary(operator, element=FLOAT, shape=(2, 2), result=FLOAT):
    node = helper.make_node(operator, ["x"], ["y"], name="the culprit")
    return model([node], {"x": (element, shape)}, {"y": (result, None)})


def reshaped_by_data():
    node = helper.make_node("Reshape", ["x", "shape"], ["y"], name="the culprit")
    return model([node], {"x": (FLOAT, [6]), "shape": (INT64, [2])}, {"y": (FLOAT, None)})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    onnx.save(embedder(), path := folder / "model.onnx")
    sizes = "--dim", "batch=2", "--dim", "tokens.1=3"
    kernport("onnx", "codegen", path, "-o", folder := folder / "new" / "c", *sizes)
    build(folder)
    return folder


def test_the_command_s_program_agrees_with_onnxruntime(built):
    session = onnxruntime.InferenceSession(embedder().SerializeToString())
    wanted = session.run(None, {"tokens": TOKENS})
    assert nmse(results(built, [TOKENS], wanted), wanted) < 1e-10
    assert run("./main", cwd=built).stdout.startswith("y float32[2, 3, 24] ")


def test_the_program_names_the_node_that_meets_a_bad_index(built):
    done = run_main(built, [TOKENS + 1], check=False)
    assert done.returncode == 1
    assert re.search("outside its array in .*look-up", done.stderr)


def test_the_program_refuses_an_input_of_another_size(built):
    assert "tokens takes 48 bytes" in run_main(built, [TOKENS[0]], check=False).stderr


@pytest.mark.parametrize(
    "damage", [lambda x: x[:-1], lambda x: x + b"\0", lambda x: x[:7] + bytes([x[7] ^ 128]) + x[8:]]
)
def test_the_program_refuses_other_weights(built, tmp_path, damage):
    (tmp_path / "other").write_bytes(damage((built / "weights.bin").read_bytes()))
    done = run(built / "main", tmp_path / "other", check=False)
    assert (done.returncode, "is damaged" in done.stderr) == (1, True)


def test_kernels_need_no_library_and_a_run_allocates_nothing(built):
    assert run("nm", "--undefined-only", built / "kernels.o").stdout == ""
    source = (built / "model.c").read_text()
    assert "alloc" not in source[source.index("model_run") :]


def test_tables_of_offsets_and_temporaries_survive_the_move(tmp_path):
    function, arguments = sampler()
    export_function(tmp_path, function, *arguments)
    build(tmp_path)
    wanted = function(*arguments)
    for found, each in zip(results(tmp_path, arguments, wanted), wanted, strict=True):
        np.testing.assert_array_equal(found, each)


def test_outputs_may_be_inputs_constants_scalars_or_empty(tmp_path):
    constant, x = normal(3, 5), normal(4, 2)

    def function(x, _unused):
        return x, x[1, 1], x[:0], x[::-1], constant[1:], constant[:, 1]

    export_function(tmp_path, function, x, x)
    build(tmp_path)
    wanted = function(x, x)
    for found, each in zip(results(tmp_path, [x, -x], wanted), wanted, strict=True):
        np.testing.assert_array_equal(found, each)


def test_any_name_stays_text(tmp_path):
    names = [
        '"}; int x; /*',
        "*/ ??/",
        "a\\",
        "%s%n\n#error",
        "$name é9",
        "a.b",
        "a-b",
        "A_B_6",
        "-",
    ]
    nodes = [helper.make_node("Neg", ["x"], [name], name=name) for name in names]
    outputs = dict.fromkeys(names, (FLOAT, [1]))
    export_model(model(nodes, {"x": (FLOAT, [1])}, outputs), tmp_path)
    build(tmp_path)
    printed = run_main(tmp_path, [np.float32([2])]).stdout
    assert printed == "".join(f"{name} float32[1] -2\n" for name in names)


def test_two_models_link_into_one_program(tmp_path):
    require_compiler()
    for seed, name in enumerate(["first", "second"]):
        export_embedder(tmp_path / name, seed, name=name)
    files = "first/main.c first/model.c first/kernels.o second/model.c second/kernels.o"
    run("cc", *STRICT.split(), *files.split(), "-o", "main", cwd=tmp_path)
    run("./main", "first/weights.bin", cwd=tmp_path)
    assert run("./main", "second/weights.bin", cwd=tmp_path, check=False).returncode == 1


def test_an_export_is_reproducible(tmp_path):
    for folder in "ab":
        export_embedder(tmp_path / folder)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_every_tier_is_a_target_whatever_this_machine_is():
    assert {"host", "x86", "avx512", "arm", "sve256", "rvv", "vlen1024-zvfh"} <= set(targets())


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (embedder(), {}, "'tokens' has shape .* give --dim batch=N --dim tokens.1=N"),
        (embedder(), {"dimensions": {"bach": 1}}, "unknown dimension 'bach'; did you mean 'batch'"),
        (embedder(), {"dimensions": {"batch": 1 << 40, "tokens.1": 1 << 40}}, "'tokens' .* over"),
        (unary("Neg"), {"dimensions": {"batch": 1}}, "no dimension 'batch'"),
        (unary("Neg"), {"target": "z80"}, "unknown target 'z80'; choose from host, .*neon"),
        (unary("Neg"), {"name": "a;b"}, "'a;b' must be a letter"),
        (unary("Neg", shape=None), {}, "input 'x' .* no rank"),
        (unary("Identity", TensorProto.STRING), {}, r"input 'x' .* tensor\(string\)"),
        (unary("Det"), {}, "the culprit"),
        (unary("NonZero", result=INT64), {}, "the culprit"),
        (reshaped_by_data(), {}, "the culprit needs Python"),
        (unary("Exp", TensorProto.DOUBLE, result=TensorProto.DOUBLE), {}, "the culprit.*float64"),
    ],
)
def test_what_cannot_be_exported_is_named_and_leaves_nothing(tmp_path, source, options, message):
    with pytest.raises(kp.KernportError, match=message):
        export_model(source, tmp_path / "new" / "c", **options)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", [*FILES, ".kernport-export.json"])
def test_a_user_s_file_is_not_replaced(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(kp.FileError, match=f"{name} is not as an export left it"):
        export_embedder(tmp_path)
    assert contents(tmp_path) == {name: b"mine"}


def test_a_second_export_replaces_its_own_files_and_keeps_an_edited_example(tmp_path):
    export_embedder(tmp_path)
    (tmp_path / "main.c").write_text("mine")
    (tmp_path / "notes").write_text("mine")
    before = contents(tmp_path)
    for _ in range(2):
        assert export_embedder(tmp_path, seed=1) == ["main.c"]
    changed = {name for name, data in contents(tmp_path).items() if data != before[name]}
    assert changed == {"weights.bin", "plan.h", ".kernport-export.json"}

    (tmp_path / "model.c").write_text("mine")
    with pytest.raises(kp.FileError, match=r"model\.c is not"):
        export_embedder(tmp_path)


def test_a_full_disk_leaves_the_earlier_export_whole(built, tmp_path):
    shutil.copytree(built, folder := tmp_path / "c")
    onnx.save(embedder(seed=1), path := tmp_path / "model.onnx")
    sizes = "--dim", "batch=2", "--dim", "tokens.1=3"
    command = "prlimit", "--fsize=3000", sys.executable, "-m", "kernport", "onnx", "codegen"
    done = run(*command, path, "-o", folder, *sizes, check=False)
    assert done.stderr == f"kernport: cannot write to {folder}: File too large\n"
    assert contents(folder) == contents(built)
