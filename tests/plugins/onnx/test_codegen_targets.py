"""Real models on this machine, and a small one on emulated processors."""

import platform

import pytest

from benchmarks.onnx_zoo import feeds, model_path
from kernport_onnx import InferenceSession
from tests.emulation import qemu
from tests.helpers import kernport, nmse
from tests.plugins.onnx.exported import build, export_function, results, run_main, sampler

pytestmark = pytest.mark.slow

RVV = "rv64,v=true,rvv_ta_all_1s=true,rvv_ma_all_1s=true"

#: A target's architecture, a processor that has it and little more, and one that falls short.
MACHINES = {
    "x86": ("x86_64", "Haswell", "IvyBridge"),
    "neon": ("aarch64", "cortex-a53", None),
    "dotprod": ("aarch64", "neoverse-n1", "cortex-a53"),
    "svei8mm256": ("aarch64", "neoverse-v1", "max,sve-default-vector-length=64"),
    "rvv": ("riscv64", f"{RVV},vlen=128", "rv64,v=false"),
    "vlen256-zvfh": (
        "riscv64",
        f"{RVV},vlen=256,zfh=true,zvfh=true",
        f"{RVV},vlen=128,zfh=true,zvfh=true",
    ),
}


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("minilm", ["batch_size=2", "sequence_length=16"]), ("resnet18", ["batch=2"])],
)
def test_a_real_model_gives_the_session_s_results(tmp_path, name, sizes):
    path, given = model_path(name), feeds(name, batch=2)
    kernport("onnx", "codegen", path, "-o", tmp_path, *(f"--dim={size}" for size in sizes))
    build(tmp_path)
    wanted = (session := InferenceSession(path)).run(None, given)
    found = results(tmp_path, [given[each.name] for each in session.get_inputs()], wanted)
    assert nmse(found, wanted) < 1e-10


@pytest.mark.parametrize("target", MACHINES)
def test_a_program_runs_right_on_its_target_and_refuses_a_lesser_one(tmp_path, target):
    architecture, enough, lesser = MACHINES[target]
    function, arguments = sampler()
    export_function(tmp_path, function, *arguments, target=target)
    build(tmp_path, None if architecture == platform.machine() else f"{architecture}-linux-musl")

    wanted, emulator = function(*arguments), (qemu(architecture), "-cpu")
    found = results(tmp_path, arguments, wanted, emulator=(*emulator, enough))
    assert max(map(nmse, found, wanted)) < 1e-10
    if lesser:
        done = run_main(tmp_path, arguments, emulator=(*emulator, lesser), check=False)
        assert (done.returncode, "this processor cannot run" in done.stderr) == (1, True)
