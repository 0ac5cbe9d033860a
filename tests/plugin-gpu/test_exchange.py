"""DLPack. The stand-in's memory is the host's, so a relabelled capsule can be read by a peer."""

import ctypes
import gc
import weakref

import numpy as np
import pytest

import kernport as kp
from kernport import exchange
from kernport.dtypes import as_dtype
from tests.helpers import normal

X = normal(4, 6)


class Relabelled:
    """Another library's array, said to be on some device."""

    def __init__(self, array, where):
        self.array, self.where, self.streams = array, where, []

    def __dlpack_device__(self):
        return self.where

    def __dlpack__(self, stream=None, max_version=None, **_):
        self.streams.append(stream)
        capsule = self.array.__dlpack__(max_version=max_version)
        self.was, exchange._head(capsule).device[:] = exchange._head(capsule).device[:], self.where
        return capsule


@pytest.fixture
def gpu(stand_in, monkeypatch):
    backend = stand_in().backend()
    monkeypatch.setattr("kernport.plugins._installed", lambda: (backend, kp.backend.FALLBACK))
    return backend


@pytest.mark.parametrize(
    ("card", "where", "stream"), [("sm_90", (2, 0), 1), ("gfx942", (10, 0), 0)]
)
def test_each_vendor_has_dlpacks_numbers(stand_in, card, where, stream):
    device = stand_in(card).backend().device
    x = kp.to_device(X, device)
    assert x.__dlpack_device__() == where
    np.testing.assert_array_equal(
        np.from_dlpack(seen := Relabelled(x[1:, ::2].T, (1, 0))), X[1:, ::2].T
    )
    assert tuple(seen.was) == where
    assert device.adopt(theirs := Relabelled(X, where)).start == X.ctypes.data
    assert theirs.streams == [stream]


def test_a_lent_array_outlives_ours(gpu):
    theirs = np.from_dlpack(Relabelled(kp.to_device(X, "gpu"), (1, 0)))
    kp.to_device(X + 1, "gpu")
    np.testing.assert_array_equal(theirs, X)
    idle = gpu.device._pool.idle_bytes
    del theirs
    assert gpu.device._pool.idle_bytes > idle


def test_their_array_is_an_argument_as_it_is_and_lives_as_long_as_ours(gpu):
    alive = weakref.ref(values := X.copy())
    x = kp.to_device(Relabelled(values[::-1, 1:], (2, 0)), "gpu")
    assert (x.shape, x.strides, x.start) == ((4, 5), (-24, 4), values.ctypes.data + 76)
    del values
    assert ctypes.c_float.from_address(x.start).value == alive()[3, 1]
    del x
    gc.collect()
    assert alive() is None


def test_memory_that_arrives_twice_is_known_to_overlap(gpu):
    theirs, calls = Relabelled(normal(8, 8), (2, 0)), []

    def note(call):
        calls.append(call.operation)
        return gpu.device.empty(call.shape, call.dtype)

    with kp.dispatch.intercepting(note):
        kp.gemm(theirs, theirs, out=theirs)
        kp.exp(theirs, out=theirs)
    assert calls == ["gemm", "copy", "elementwise"]


def test_what_cannot_be_shared_is_refused(gpu, stand_in):
    with pytest.raises(kp.DTypeError, match=r"no backend runs on its device.*\(2, 1\)"):
        kp.softmax(Relabelled(X, (2, 1)))
    x = kp.to_device(X, "gpu")
    with pytest.raises(BufferError, match="negative strides"):
        x[::-1].__dlpack__()
    with pytest.raises(BufferError, match="not on"):
        x.__dlpack__(dl_device=(1, 0), copy=False)
    with pytest.raises(BufferError, match="MUSA"):
        kp.to_device(X, stand_in("mp_31").backend().device).__dlpack__()
    np.testing.assert_array_equal(np.from_dlpack(x, device="cpu"), X)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int64", "bool"])
def test_pytorch_reads_our_capsules_and_we_read_its(gpu, dtype):
    import torch

    values = (3 * X).astype(as_dtype(dtype))
    x = kp.to_device(values, "gpu")[1:].T
    theirs = torch.from_dlpack(Relabelled(x, (1, 0)))
    assert theirs.dtype == getattr(torch, dtype)
    np.testing.assert_array_equal(theirs.float().numpy(), values[1:].T.astype(np.float32))
    back = kp.to_device(Relabelled(theirs, (2, 0)), "gpu")
    assert (back.start, back.shape, back.strides, back.dtype) == (
        x.start,
        x.shape,
        x.strides,
        x.dtype,
    )
