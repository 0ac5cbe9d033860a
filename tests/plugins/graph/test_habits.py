"""Traced tensors answer NumPy's operators and functions as arrays do."""

import ml_dtypes
import numpy as np
import pytest

import kernport as kp
from kernport_graph import jit
from tests.helpers import normal

HABITS = [
    lambda x: x @ x.mT,
    lambda x: normal(2, 5) @ x,
    lambda x: x @ x[0, 0],
    lambda x: x[0, :, 0] @ x,
    lambda x: x[0, 0] @ x[1, 1],
    lambda x: x // 0.1,
    lambda x: (x * 100).astype(np.int64) * (1 << 53) // 7 % x.shape[0],
    lambda x: np.stack(divmod(x, np.float32(0.3)), -1),
    lambda x: (x > 0) & ~(x > 1) | (x < -1) ^ True,
    lambda x: np.broadcast_to(x[:, :1], (2, *x.shape)),
    lambda x: x.T.reshape(-1, 2)[::-3],
    lambda x: np.concatenate([x, np.flip(x, 1)], axis=-1),
    lambda x: np.squeeze(np.expand_dims(np.moveaxis(x, 0, -1), 1), 1),
    lambda x: np.where(x > 0, np.transpose(np.reshape(x, x.shape[::-1])), 0),
    lambda x: x[np.array([[1, -1]])],
    lambda x: np.arctan(x),
]


@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_gives_what_it_gives_on_arrays(habit):
    fast = jit(habit, varying={"x": {0: "n"}})
    for x in normal(3, 5, 4), normal(7, 5, 4):
        found, wanted = fast(x), habit(x)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6, strict=True)
        else:
            np.testing.assert_array_equal(found, wanted, strict=True)


def test_an_operator_updates_in_place():
    @jit
    def halve(x):
        x //= 2

    halve(x := np.arange(4))
    assert x.tolist() == [0, 0, 1, 1]
    with pytest.raises(kp.DTypeError, match="left_shift"):
        jit(lambda x: x << 1)(normal(2))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ">f4", bool])
def test_large_arguments_of_any_dtype_are_read_where_they_lie(dtype):
    x, fast = (normal(1 << 17) > 0).astype(dtype), jit(lambda x: x[1:].astype(np.float32))
    x.flags.writeable = False
    assert all((fast(x) == x[1:]).all() for _ in range(3))
