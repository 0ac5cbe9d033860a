"""The binding and the device, for every vendor, against the recording stand-in."""

import gc
import os
import shutil

import numpy as np
import pytest

import kernport as kp
from kernport.placement import device_for
from kernport_gpu import driver, memory
from kernport_gpu.backend import Gpu
from kernport_gpu.errors import DriverError
from kernport_gpu.vendors import VENDORS
from kernport_graph import jit
from kernport_llm import Model
from tests.helpers import normal, python
from tests.plugins.llm.tiny import Tiny

every_vendor = pytest.mark.parametrize("card", ["sm_90", "gfx942", "mp_31"])
X = normal(3, 32)


@pytest.mark.parametrize(
    ("card", "target"),
    [
        ("sm_80", ("cuda", 80, 32)),
        ("sm_90", ("cuda", 90, 32)),
        ("gfx942", ("hip", "gfx942", 64)),
        ("gfx1100", ("hip", "gfx1100", 32)),
        ("mp_31", ("musa", 31, 32)),
    ],
)
def test_the_card_is_recognized_without_making_a_context(stand_in, card, target):
    backend = (library := stand_in(card)).backend()
    assert backend.reason is None
    found = backend.device.driver
    assert found.target == target
    assert found.processors == library.card["processors"]
    assert found.shared_bytes == library.card["shared_bytes"]
    assert backend.details.startswith("Stand-in")
    assert not library.count("DevicePrimaryCtxRetain")


@pytest.mark.parametrize(
    ("card", "changes", "advice"),
    [
        ("sm_90", {"devices": 0}, "finds no GPU"),
        ("sm_90", {"version": 11080}, "CUDA 11.8, not 12: install"),
        ("sm_90", {"major": 7, "minor": 5}, "sm_75"),
        ("gfx942", {"version": 50731921}, "HIP 5: install ROCm 6"),
        ("mp_31", {"major": 2}, "mp_21"),
    ],
)
def test_an_unfit_machine_is_declined_with_the_reason(stand_in, card, changes, advice):
    backend = stand_in(card, **changes).backend()
    assert advice in backend.reason
    with pytest.raises(kp.Unsupported, match=advice):
        kp.to_device(X, backend.device)


def test_a_missing_driver_or_symbol_is_declined_with_advice(stand_in):
    absent = [type("Absent", (type(each),), {"libraries": ("absent.so",)})() for each in VENDORS]
    assert all(each.driver_advice in Gpu(absent).reason for each in VENDORS)
    vendor = stand_in().vendor
    type(vendor).renamed = {**vendor.renamed, "GraphLaunch": "Unheard"}
    assert "too old to have cuUnheard: install" in Gpu([*absent, vendor]).reason


@pytest.mark.parametrize(
    ("place", "how"),
    [
        ("_rocm_sdk_core/lib/libamdhip64.so.7", "sys.path.append(root)"),
        ("_rocm_sdk_core_nonce/lib/libamdhip64.so.8", "sys.path.append(root)"),
        ("torch/lib/libamdhip64.so", "sys.path.append(root)"),
        ("lib/libamdhip64.so.7", "os.environ['ROCM_PATH'] = root"),
        ("lib/libamdhip64.so.6", "sys.prefix = root"),
        ("any where/libamdhip64-1a2b.so.6.4.1", "ctypes.CDLL(file); sys.path.append(rival)"),
    ],
)
def test_a_hip_runtime_from_a_wheel_or_already_loaded_is_the_first_tried(
    stand_in, tmp_path, place, how
):
    file, rival = tmp_path / place, tmp_path / "rival"
    for each in file, rival / "torch/lib/libamdhip64.so":
        each.parent.mkdir(parents=True)
        shutil.copy(*stand_in("gfx942").vendor.libraries, each)
    code = f"""
        import ctypes, os, sys
        from kernport_gpu import driver, vendors
        root, file, rival = {[*map(str, (tmp_path, file, rival))]}
        {how}
        print(driver._open(vendors.Hip())._name)
    """
    assert python(code).stdout == f"{file}\n"


def test_a_driver_that_is_there_and_does_not_load_is_the_reason(tmp_path):
    (file := tmp_path / "libcuda.so.1").write_text("damaged")
    vendor = type("Damaged", (type(VENDORS[0]),), {"libraries": ("absent.so", str(file))})()
    assert f"{file} does not load" in Gpu([vendor]).reason


def test_a_triton_that_lacks_the_vendor_is_declined_with_advice(stand_in):
    with pytest.warns(kp.PluginWarning):
        assert "install FlagTree" in stand_in("mp_31").backend(trial=True).device.tried()


def test_work_on_the_host_touches_no_driver_and_asking_for_one_imports_no_triton():
    python(
        """
        import sys
        kp.softmax(np.ones(3, np.float32))
        (gpu,) = (each for each in kp.backends() if each.name == "gpu")
        assert "_found" not in vars(gpu.device)
        assert gpu.available or gpu.reason
        assert not {"triton", "torch"} & set(sys.modules)
        """
    )


def test_wrong_results_in_the_trial_decline_the_device(stand_in):
    backend = stand_in().backend(trial=True)  # Its kernels write nothing.
    with kp.using(backend):
        with pytest.warns(kp.PluginWarning, match="will not use the GPU"):
            assert device_for(1) is None
        assert kp.which("softmax", X) == "fallback"
    assert "trial of softmax gave wrong results" in backend.reason
    with pytest.raises(kp.Unsupported, match="wrong results"):
        backend.device.empty((1,), np.float32)


@pytest.fixture
def any_triton(monkeypatch):
    monkeypatch.setattr("kernport_gpu.compiler.supports", lambda target: True)


@every_vendor
def test_a_launch_passes_its_arguments_in_the_kernels_order(stand_in, any_triton, card):
    backend = (library := stand_in(card)).backend()
    x, weight = kp.to_device(X, backend.device), kp.to_device(X[0], backend.device)
    with kp.using(backend):
        out = kp.rms_norm(x[::-1], weight, eps=0.25)
    ((_, programs, values),) = library.launched
    assert programs == 1
    assert values == [weight.start, 0.25, x.start + 2 * 128, -32, out.start, 32, 3, 3, 32]
    assert library.count("FuncSetAttribute") == (card != "gfx942")
    np.testing.assert_array_equal(np.asarray(x[1:, 3:]), X[1:, 3:])


def use_everything(backend):
    step = jit(lambda x: kp.softmax(x * x))
    with kp.using(backend):
        for _ in range(3):
            np.asarray(step(kp.to_device(X, backend.device)))
        backend.device.synchronize()
        assert backend.device.has_room(1)


@every_vendor
def test_every_return_code_is_checked(stand_in, any_triton, card):
    use_everything((library := stand_in(card)).backend())
    used = {name for name, _ in library.calls}
    unused = {"GetErrorString", "MemFree", "GraphExecDestroy", "FuncSetAttribute"}
    assert used >= driver.FUNCTIONS.keys() - unused
    for function in used - {"GraphExecDestroy"}:
        (library := stand_in(card)).failing[function] = 700
        message = f"{library.vendor.symbol(function)} failed: the stand-in's error .700."
        with pytest.raises(kp.KernportError, match=message):
            use_everything(library.backend())
        library.failing.clear()


@every_vendor
def test_a_step_replays_as_one_graph_which_is_freed_with_it(stand_in, any_triton, card):
    backend = (library := stand_in(card)).backend()
    w, x = kp.quantize(normal(32, 32), "q4_0"), kp.to_device(X, backend.device)
    with kp.using(backend):
        program = jit(lambda x: kp.softmax(kp.linear(kp.rms_norm(x), w))).compile(x).program
    program.run()
    program.run()
    del library.calls[:], library.launched[:]
    program.run()
    assert [name for name, _ in library.calls if not name.startswith("Ctx")] == ["GraphLaunch"]
    assert len(library.launched) == 3
    del program
    gc.collect()
    assert library.count("GraphExecDestroy") == 1


@every_vendor
def test_another_librarys_device_stays_current(stand_in, any_triton, card):
    backend = (library := stand_in(card)).backend()
    library.objects.append("another device")
    library.context = theirs = len(library.objects) - 1
    use_everything(backend)
    assert library.context == theirs


def test_no_error_is_left_for_another_library_to_find(stand_in):
    device = (library := stand_in("gfx942", memory=1 << 20)).backend().device
    with pytest.raises(MemoryError):
        device.allocate(1 << 21)
    assert not library.last_error


def test_memory_dropped_as_a_capture_begins_is_freed_after_it(stand_in, monkeypatch):
    monkeypatch.setattr(memory, "MOST_IDLE", 0)
    device = (library := stand_in()).backend().device
    blocks, run = [device.allocate(1)], device.driver.run

    def collecting(function, *arguments):
        run(function, *arguments)
        if function == "StreamBeginCapture":
            blocks.clear()

    monkeypatch.setattr(device.driver, "run", collecting)
    device.driver.capture([])
    assert library.count("MemFree") == 1


def test_a_failed_capture_is_ended(stand_in):
    backend = (library := stand_in()).backend()
    x, recording = kp.to_device(X, backend.device), backend.recording()
    recording.capture(lambda: backend.softmax(x, 1, x.device.empty(x.shape, x.dtype)))
    recording.replay()
    library.failing["LaunchKernel"] = 1
    with pytest.raises(DriverError):
        recording.replay()
    library.failing.clear()
    recording.replay()
    assert len(library.launched) == 2


def test_weights_are_uploaded_once_and_freed_with_their_owner(stand_in):
    backend = (library := stand_in()).backend()
    w, x = kp.quantize(normal(512, 32), "q4_0"), kp.to_device(X, backend.device)
    with kp.using(backend):
        for _ in range(3):
            kp.linear(x, w)
    assert library.count("MemcpyHtoD") == 2
    idle, nbytes = backend.device._pool.idle_bytes, w.data.size
    del w
    assert backend.device._pool.idle_bytes == idle + nbytes


@pytest.mark.parametrize(("experts", "is_whole"), [(15, True), (16, False)])
def test_a_stack_of_experts_that_kernels_cannot_count_is_split(stand_in, experts, is_whole):
    w = kp.Weights("q4_0", (1 << 25, 32), bytes)
    arguments = X, np.zeros(3, np.int32), *[w] * experts
    call = kp.Call("expert_linear", arguments, (3, w.shape[0]), X.dtype, None)
    with kp.using(backend := stand_in().backend()):
        assert (backend.declines(call) is None) == is_whole
        assert kp.which("expert_linear", *arguments) == "gpu"


def test_the_pool_reuses_blocks_and_gives_back_what_it_would_hoard(stand_in, monkeypatch):
    monkeypatch.setattr(memory, "MOST_IDLE", 1 << 20)
    device = (library := stand_in(memory=1 << 24)).backend().device
    assert len({device.allocate(nbytes).address for nbytes in (100_000, 99_999, 100_001)}) == 1
    assert (library.count("MemAlloc"), library.count("MemFree")) == (1, 0)
    device.allocate(1 << 21)
    assert library.memory == 1 << 24


@every_vendor
def test_running_out_of_memory_is_a_clear_error_and_harms_nothing(stand_in, card):
    device = stand_in(card, memory=1 << 20).backend().device
    kept = kp.to_device(X, device)
    device.allocate(900_000)  # Idle from now on, and in the way of the next.
    device.allocate(800_000)
    for nbytes in 1 << 21, 1 << 70:
        with pytest.raises(MemoryError, match=r"Stand-in is out of memory.* free") as raised:
            device.allocate(nbytes)
        assert isinstance(raised.value, kp.KernportError)
    np.testing.assert_array_equal(np.asarray(kp.to_device(np.asarray(kept), device)), X)


def test_a_model_goes_to_a_gpu_only_if_it_fits(stand_in):
    with kp.using(stand_in(memory=8 << 30).backend()):
        assert [device_for(gigabytes << 30) for gigabytes in (7, 8)] == ["gpu", None]


@pytest.mark.parametrize(("format", "where"), [("q4_k", "gpu"), ("tq2_0", "cpu")])
def test_a_model_stays_on_the_host_if_the_gpu_lacks_its_format(stand_in, tmp_path, format, where):
    tiny = Tiny(layers=1, width=256, feed_forward_width=256, head_width=64)
    path = tiny.write_gguf(tmp_path / "tiny.gguf")
    with kp.using(stand_in().backend()):
        assert Model.load(path, quantize=format).device.name == where
        assert Model.load(path, quantize=format, device="gpu").device.name == "gpu"


def test_a_forked_child_is_told_that_it_has_lost_the_gpu(stand_in, monkeypatch):
    x = kp.to_device(X, (backend := stand_in().backend()).device)
    with kp.using(backend):
        monkeypatch.setattr(os, "getpid", lambda: -1)
        assert device_for(1) is None
    assert "use spawn" in backend.reason
    with pytest.raises(kp.Unsupported, match="use spawn"):
        np.asarray(x)
