from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import wraps

import numpy as np
import pytest

import kernport as kp
from kernport_graph import jit
from kernport_graph.function import MAX_GRAPHS
from tests.core.stand_in import StandIn
from tests.helpers import backend_names, nmse, normal

W, GAIN = kp.quantize(normal(64, 64) / 8, "q8_0"), normal(64)


def block(x):
    hidden = kp.linear(kp.rms_norm(x, GAIN), W)
    return x + kp.swiglu(hidden, 2 * hidden).reshape(-1, 8, 8).swapaxes(1, 2).reshape(x.shape)


def counted(function):
    @wraps(function)
    def wrapper(*arguments, **options):
        wrapper.traces += 1
        return function(*arguments, **options)

    wrapper.traces = 0
    return wrapper


@pytest.mark.parametrize("name", backend_names())
def test_a_replay_gives_what_direct_calls_give(name):
    fast = jit(slow := counted(block))
    with kp.using(name):
        for seed in range(3):
            assert nmse(fast(normal(9, 64, seed=seed)), block(normal(9, 64, seed=seed))) < 1e-10
    assert slow.traces == 1


def test_a_graph_is_one_step_until_an_operation_cannot_be_recorded():
    x = normal(9, 64)
    with kp.using("portable"):
        assert len(jit(block).compile(x).program.steps) == 1
        split = jit(lambda x: block(kp.gemm(block(x), np.eye(64)).astype(np.float32)))
        assert len(split.compile(x).program.steps) == 4
        assert nmse(split(x), block(block(x))) < 1e-10


def test_shapes_values_and_backends_each_get_a_trace_of_their_own():
    fast = jit(slow := counted(lambda x, factor: x * factor))
    x = np.ones(3, np.int64)
    assert [fast(x, factor).dtype for factor in (1, 1.0, 1)] == [np.int64, np.float64, np.int64]
    assert [np.signbit(fast(x, zero)[0]) for zero in (0.0, -0.0)] == [False, True]
    fast(x[:2], 1)
    with kp.using("fallback"):
        fast(x, 1)
    assert slow.traces == 6


def test_old_graphs_are_dropped():
    fast = jit(slow := counted(kp.exp))
    for size in [*range(1, MAX_GRAPHS + 2), 1]:
        fast(normal(size))
    assert slow.traces == MAX_GRAPHS + 2


def test_a_shape_error_comes_before_anything_runs():
    @jit
    def faulty(x, state):
        state += 1
        return kp.linear(x, W)

    state = np.zeros(3, np.float32)
    with pytest.raises(kp.ShapeError, match="63 is not 64"):
        faulty(normal(63), state)
    assert not state.any()


def test_results_never_alias_the_arena_or_the_arguments():
    fast, x = jit(lambda x: (x + 1, x)), normal(5)
    first, same = fast(x)
    fast(x * 0)
    assert (first == x + 1).all()
    assert (same == x).all()
    assert not np.shares_memory(same, x)


def test_buffers_are_reused():
    def chain(x):
        for _ in range(50):
            x = kp.exp(-x)
        return x

    x = normal(1024)
    assert jit(chain).compile(x).arena_bytes == 2 * x.nbytes
    assert nmse(jit(chain)(x), chain(x)) < 1e-10


@pytest.mark.parametrize("view", [np.s_[:, :4], np.s_[:, ::2]], ids=["rows apart", "with gaps"])
def test_an_argument_that_is_written_follows_its_buffer(view):
    store = jit(lambda cache, row, at: kp.scatter_rows(row, at, out=cache) is None)
    caches = [np.zeros((3, 4), np.float32) for _ in range(3)] + [np.zeros((3, 8), np.float32)[view]]
    for at in range(2):
        for number, cache in enumerate(caches, 1):
            store(cache, np.full((1, 4), number, np.float32), np.array([at]))
    for number, cache in enumerate(caches, 1):
        assert cache.tolist() == [[number] * 4, [number] * 4, [0] * 4]


@pytest.mark.parametrize("name", backend_names())
def test_a_replay_checks_its_indices_and_loses_nothing(name):
    store = jit(lambda cache, at: kp.scatter_rows(normal(2, 4), at, out=cache))
    cache = np.zeros((3, 4), np.float32)
    with kp.using(name):
        with pytest.raises(kp.OutOfRange):
            store(cache, np.array([0, 3]))
        assert not cache.any()
        assert (store(cache, np.array([0, 2]))[::2] == normal(2, 4)).all()


def test_captured_arrays_are_held_by_reference():
    total, step = np.zeros(3, np.float32), np.ones(3, np.float32)
    advance = jit(lambda: kp.add(total, step, out=total))
    advance()
    step[:] = 10
    assert advance().tolist() == total.tolist() == [11, 11, 11]


def test_structures_methods_and_nested_functions():
    pair = namedtuple("pair", "left right")

    class Layer:
        @jit
        def __call__(self, given, *, scale):
            return {"sum": jit(kp.add)(*given) * scale, "rest": [None, pair(given.left[0], "text")]}

    result = Layer()(pair(np.ones(2), np.ones(2)), scale=3)
    assert result["sum"].tolist() == [6, 6]
    assert result["rest"] == [None, pair(1, "text")]


def test_single_elements_are_values_as_in_numpy():
    def shuffle(x):
        y = x * 2
        first = y[0, 0]
        y[0, 0], y[1, 1] = y[1, 1], first
        first += 1
        total = alias = kp.sum(y)
        total += 1
        half = other = total // 2
        half += x[0]
        return y, first, total, alias, half, other

    for found, wanted in zip(jit(shuffle)(normal(3, 3)), shuffle(normal(3, 3)), strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_threads_share_a_function():
    fast, inputs = jit(block), [normal(40, 64, seed=seed) for seed in range(8)]
    wanted = [fast(x) for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(fast, inputs * 25))
    np.testing.assert_array_equal(found, wanted * 25)


def test_a_graph_runs_on_the_device_of_its_arguments_as_one_replay():
    backend, fast, x = StandIn(), jit(block), normal(9, 64)
    device = backend.device
    with kp.using(backend):
        on_device = kp.to_device(x, device)
        fast(on_device)
        backend.replays = device.bytes_written = device.bytes_read = 0
        result = fast(on_device)
    assert (backend.replays, device.bytes_written, device.bytes_read) == (1, 0, 0)
    with kp.using("fallback"):
        assert nmse(result, block(x)) < 1e-10


@pytest.mark.parametrize("peek", [bool, float, int, np.asarray, np.sum])
def test_traced_values_cannot_be_read(peek):
    with pytest.raises(kp.KernportError):
        jit(peek)(normal(1))


def test_misuse_is_named():
    x = normal(3)
    leaked = jit(kp.neg).graph(x).outputs
    with pytest.raises(kp.InvalidArgument, match="outside the trace"):
        kp.exp(leaked[0])
    with pytest.raises(kp.InvalidArgument, match="another trace"):
        jit(lambda y: y + leaked[0])(x)
    with pytest.raises(kp.DTypeError, match="hashable"):
        jit(lambda _: None)({1})
    overwrite = jit(kp.exp)
    with pytest.raises(kp.InvalidArgument, match="overlaps"):
        overwrite(x, out=x)
    with pytest.raises(kp.InvalidArgument, match="read-only"):
        overwrite(x, out=np.broadcast_to(normal(3), 3))
