"""Operands that NumPy treats specially mean the same here, or are refused."""

import itertools
import mmap

import numpy as np
import pytest

import kernport as kp
from tests.helpers import backend_names, normal

COMPARISONS = "less", "less_equal", "greater", "greater_equal", "equal", "not_equal"
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]


def extremes(dtype):
    limits = np.iinfo(dtype)
    return np.array([limits.min, 0, 1, limits.max // 2, limits.max // 2 + 1, limits.max], dtype)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_compare_exactly_whatever_their_range(dtype):
    x, limits = extremes(dtype), np.iinfo(dtype)
    others = [limits.min - 1, limits.max, limits.max + 1, 300, -1, 2**70, -(2**70)]
    others += [extremes(each)[:, None] for each in INTEGERS]
    for name, other in itertools.product(COMPARISONS, others):
        with kp.using("fallback" if name != "less" else backend_names()[0]):
            for pair in (x, other), (other, x):
                wanted = getattr(np, name)(*pair)
                np.testing.assert_array_equal(getattr(kp, name)(*pair), wanted, strict=True)


def test_a_bound_beyond_the_dtype_clamps_nothing():
    x = extremes(np.uint8)
    np.testing.assert_array_equal(kp.clamp(x, -5, 300), x, strict=True)
    np.testing.assert_array_equal(kp.clamp(x, 2, 300), np.clip(x, 2, 300), strict=True)
    with pytest.raises(kp.InvalidArgument, match="300"):
        kp.clamp(x, 300)


@pytest.mark.parametrize(
    "call",
    [
        kp.sum,
        lambda x: kp.add(1, x),
        lambda x: kp.sum([x, x]),
        lambda x: kp.sum([[x.data], (x,)]),
        lambda x: kp.concat([x.data, x]),
        lambda x: kp.exp(x.data, out=x),
        lambda x: kp.quantize(x, "f32"),
        lambda x: kp.Weights("f32", (2, 2), x),
        lambda x: kp.to_device(x, "cpu"),
    ],
)
def test_a_mask_is_never_ignored(call):
    for _ in range(3):
        kp.sum(normal(2, 2))
    with pytest.raises(kp.DTypeError, match="masked array"):
        call(np.ma.masked_less(normal(2, 2), 0))


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: read_only(x[:]),
        lambda x: x.data.toreadonly(),
        lambda x: np.broadcast_to(x, x.shape),
        lambda x: read_only(np.from_dlpack(x)),
    ],
)
@pytest.mark.parametrize("memory", [bytearray, lambda size: mmap.mmap(-1, size), None])
def test_weights_do_not_follow_a_buffer_that_changes(view, memory):
    matrix = np.frombuffer(memory(64), np.float32).reshape(4, 4) if memory else normal(4, 4)
    matrix[:] = wanted = normal(4, 4)
    weights = kp.Weights("f32", (4, 4), view(matrix))
    matrix[:] = 0
    np.testing.assert_array_equal(kp.dequantize(weights), wanted)


def test_nor_an_array_that_was_read_only_for_a_while():
    weights = kp.Weights("f32", (4, 4), matrix := read_only(normal(4, 4)))
    matrix.flags.writeable = True
    matrix[:] = 0
    np.testing.assert_array_equal(kp.dequantize(weights), normal(4, 4))


def test_weights_read_an_array_in_its_own_byte_order():
    weights = kp.Weights("f32", (4, 4), normal(4, 4).astype(">f4"))
    np.testing.assert_array_equal(kp.dequantize(weights), normal(4, 4))
