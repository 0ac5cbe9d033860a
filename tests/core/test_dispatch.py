import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernport as kp
from kernport.routing import Route
from tests.helpers import backend_names, nmse, normal

X = normal(3, 8)


class Sevens(kp.Backend):
    name = "sevens"

    def __init__(self):
        self.asked = 0

    def declines(self, call):
        self.asked += 1
        return "the width is odd" if call.shape[-1] % 2 else None

    def softmax(self, x, axis=-1, out=None):
        return np.full(x.shape, 7)


def test_a_backend_takes_only_what_it_overrides_and_accepts():
    with kp.using(Sevens()):
        assert kp.which("softmax", X) == "sevens"
        assert kp.which("softmax", X[:, :7]) == kp.which("rms_norm", X) == "fallback"
        assert (kp.softmax(X) == 7).all()
        assert kp.softmax(X).dtype == np.float32
        assert kp.softmax(X[:, :7]).sum() == pytest.approx(3)


def test_the_choice_is_remembered_but_not_without_bound():
    with kp.using(backend := Sevens()):
        for _ in range(3):
            kp.softmax(X)
    assert backend.asked == 1
    route = Route([backend], named=True)
    for size in range(10_000):
        route.choose(kp.Call("softmax", (), (size,), X.dtype, None))
    assert len(route._choices) <= 4096


def test_an_error_in_a_kernel_is_no_decline():
    class Broken(Sevens):
        def softmax(self, x, axis=-1, out=None):
            raise ZeroDivisionError

    with kp.using(Broken()), pytest.raises(ZeroDivisionError):
        kp.softmax(X)


def test_a_result_of_the_wrong_shape_is_an_error():
    class Flat(Sevens):
        def softmax(self, x, axis=-1, out=None):
            return x[0]

    with kp.using(Flat()), pytest.raises(kp.ShapeError, match=r"sevens\.softmax returned"):
        kp.softmax(X)


def test_an_override_with_another_signature_is_refused():
    class Other(Sevens):
        def softmax(self, x, dim=-1, out=None): ...

    with pytest.raises(kp.DTypeError, match=r"\(x, axis=-1, out=None\)"), kp.using(Other()):
        pass


def test_using_nests_and_stays_in_its_thread():
    default = kp.which("softmax", X)
    with kp.using(Sevens()), ThreadPoolExecutor(1) as pool:
        assert pool.submit(kp.which, "softmax", X).result() == default
        with kp.using("fallback"):
            assert kp.which("softmax", X) == "fallback"
        assert kp.which("softmax", X) == "sevens"
    assert kp.which("softmax", X) == default


def test_using_stays_in_its_task():
    async def choice(backend):
        with kp.using(backend):
            await asyncio.sleep(0)
            return kp.which("softmax", X)

    async def both():
        return await asyncio.gather(choice(Sevens()), choice("fallback"))

    assert asyncio.run(both()) == ["sevens", "fallback"]


def test_missing_and_unavailable_backends_raise():
    class Absent(Sevens):
        reason = "there is no such chip"

    with pytest.raises(kp.Unsupported, match="did you mean 'fallback'"), kp.using("falback"):
        pass
    with pytest.raises(kp.Unsupported, match="no such chip"), kp.using(Absent()):
        pass


def test_require_asks_the_backends_in_use():
    class Half(Sevens):
        features = frozenset({"fp16"})

    with kp.using(Half()):
        kp.require("fp16")
    with kp.using("fallback"), pytest.raises(kp.Unsupported, match="fp16"):
        kp.require("fp16")


@pytest.mark.parametrize("name", backend_names())
class TestAwkwardArrays:
    @pytest.fixture(autouse=True)
    def backend(self, name):
        with kp.using(name):
            yield

    def test_out_may_overlap_an_input(self):
        x, w = normal(9, 32), kp.quantize(normal(32, 32), "f32")
        wanted = kp.linear(x, w)
        assert kp.linear(x, w, out=x) is x
        assert (x == wanted).all()
        row = np.arange(100, dtype=np.float32)
        kp.copy(row[:-1], out=row[1:])
        assert (row[1:] == np.arange(99)).all()

    def test_out_may_be_strided(self):
        room = np.zeros((8, 6), np.float32)
        kp.softmax(X, out=room[:, ::2].T)
        assert (kp.softmax(X) == room[:, ::2].T).all()
        assert not room[:, 1::2].any()

    def test_swapped_unaligned_broadcast_and_listed_inputs_read_as_the_clean_one(self):
        unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
        for x in X.astype(X.dtype.newbyteorder()), unaligned:
            assert (kp.softmax(x) == kp.softmax(X)).all()
        assert (kp.softmax(np.broadcast_to(X[0], X.shape)) == kp.softmax(X[0])).all()
        assert nmse(kp.softmax(X.tolist()), kp.softmax(X)) < 1e-10

    def test_empty_arrays(self):
        w = kp.quantize(normal(5, 32), "q8_0")
        assert kp.linear(normal(0, 32), w).shape == (0, 5)
        assert kp.linear(normal(2, 0), normal(3, 0)).tolist() == [[0, 0, 0]] * 2
        assert kp.softmax(normal(2, 0)).shape == (2, 0)
        assert kp.gather_rows(w, []).shape == (0, 32)
        assert not kp.attention(normal(1, 1, 2, 4), *[normal(1, 1, 0, 4)] * 2).any()

    @pytest.mark.parametrize("x", [np.int8([3]), np.float16([3]), np.float64([3]), np.bool([1]), 3])
    @pytest.mark.parametrize("y", [2, 2.5, np.float32(2), np.int64([2]), np.float64([2])])
    def test_dtypes_combine_as_in_numpy(self, x, y):
        for ours, theirs in (kp.add, np.add), (kp.divide, np.divide):
            assert ours(x, y).dtype == theirs(x, y).dtype
            np.testing.assert_array_equal(ours(x, y), theirs(x, y))
