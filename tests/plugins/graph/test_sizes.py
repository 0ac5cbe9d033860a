import copy
import gc
import math
import operator
import tracemalloc
import weakref
from numbers import Integral

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernport as kp
from kernport.program import Program
from kernport_graph import arange, as_tensor, broadcast_to, jit, stretches
from kernport_graph.executable import LARGE
from kernport_graph.sizes import Scope, Values
from tests.helpers import nmse, normal
from tests.plugins.graph.test_jit import block, counted

OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
OPERATORS += [operator.eq, operator.lt, operator.ge, min, max, lambda a, b: a in {1: b}]
PAIRS = st.tuples(st.integers(0, 6), st.integers(0, 6))


@given(
    st.lists(st.tuples(st.sampled_from(OPERATORS), st.integers(0, 30), st.integers(0, 30))),
    PAIRS,
)
def test_sizes_compute_as_integers_do_wherever_the_guards_hold(steps, examples):
    def run(*sizes):
        values = [*sizes, 1, -2, 3]
        for function, *picks in steps[:8]:
            left, right = (values[pick % len(values)] for pick in picks)
            try:
                values.append(function(left, right))
            except ZeroDivisionError:
                values.append(7)
        return values

    scope = Scope()
    symbolic, admitted = run(*map(scope.new, "ab", examples)), []
    for other in np.ndindex(7, 7):
        if scope.admits(values := Values(zip(scope.axes.values(), other, strict=True))):
            assert list(values.all(symbolic)) == run(*other)
            admitted.append(other)
    assert examples in admitted


def test_new_sizes_need_no_new_trace():
    fast = jit(slow := counted(block), varying={"x": {0: "rows"}})
    for rows in [9, 2, 64, 8, 300, 5, 9, 300, 300]:
        assert nmse(fast(normal(rows, 64)), block(normal(rows, 64))) < 1e-10
    assert slow.traces == 1
    assert [fast(normal(rows, 64)).shape for rows in (0, 1)] == [(0, 64), (1, 64)]


ENDS = st.none() | st.integers(-7, 7)


@given(st.builds(slice, ENDS, ENDS, st.sampled_from([None, 1, 2, 3, -1, -2])))
def test_slices_of_any_length_are_numpy_s(index):
    fast = jit(lambda x: x[index], varying={"x": {0: "n"}})
    for length in (5, 8, 0, 3, 1, 6):
        assert fast(np.arange(length)).tolist() == [*range(length)][index]


def test_sizes_become_values_ranges_and_views_of_constants():
    table = normal(50, 3)
    table.flags.writeable = False

    def function(x, past):
        n, start = x.shape[0], past.shape[0]
        rows = as_tensor(table)[start : start + n] + broadcast_to(np.float32(2), (n, 3))
        return rows * x / n, arange(start, start + n), as_tensor([n, 2 * start]), n + start

    fast = jit(slow := counted(function), varying={"x": {0: "n"}, "past": {0: "past"}})
    for n, start in (2, 5), (7, 4), (4, 20):
        arguments = normal(n, 3), normal(start)
        for found, wanted in zip(fast(*arguments), function(*arguments), strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-6, strict=True)
    assert slow.traces == 1


def test_a_view_of_a_captured_array_follows_it():
    table = np.ones(9, np.float32)
    fast = jit(lambda x: x * (as_tensor(table)[: x.shape[0]] + 1), varying={"x": {0: "n"}})
    assert fast(table[:2].copy()).tolist() == [2, 2]
    table += 1
    assert fast(np.ones(2, np.float32)).tolist() == [3, 3]


FILTERS = normal(2, 3, 3, 3)
OPERATIONS = [
    lambda x: kp.conv2d(x, FILTERS, stride=2, padding=1),
    lambda x: kp.max_pool2d(x, 2) + kp.avg_pool2d(x, 2),
    lambda x: kp.conv1d(x[:, :, 0], FILTERS[:, :, 0]),
    lambda x: kp.mean(x, (0, 2)) + kp.max(x) + kp.argmax(x),
    lambda x: kp.top_k(x, 2)[0],
    lambda x: kp.layer_norm(x, x[0, 0, 0]) + kp.softmax(x, 2),
    lambda x: kp.attention(x, x, x, causal=True, scale=0.3),
    lambda x: kp.gather_rows(x[0, 0], np.array([1, -1])),
    lambda x: kp.ger(x[0, 0, 0], kp.gemv(x[0, 0], x[0, 0, 0])) * kp.iamax(x[0, 0, 0]),
    lambda x: kp.transpose(x, (0, 2, 3, 1)).reshape(-1, 3)[1::2],
]


@pytest.mark.parametrize("function", OPERATIONS)
def test_operations_leave_sizes_symbolic(function):
    fast = jit(slow := counted(function), varying={"x": {0: "batch", 2: "height", 3: "width"}})
    for shape in (2, 3, 11, 13), (5, 3, 14, 16), (4, 3, 17, 22):
        assert nmse(fast(normal(*shape)), function(normal(*shape))) < 1e-10
    assert slow.traces == 1


def test_code_that_needs_a_size_s_value_gets_a_trace_for_each():
    fast = jit(slow := counted(lambda x: sum(x[i] for i in range(len(x)))), varying={"x": {0: "n"}})
    assert [fast(np.ones((n, 1)))[0] for n in (2, 3, 2)] == [2, 3, 2]
    assert slow.traces == 2


def test_axes_of_one_name_may_still_differ():
    fast = jit(lambda *xs: kp.concat(xs), varying={"xs": {0: "n"}})
    assert [len(fast(normal(a), normal(b))) for a, b in [(2, 2), (2, 3), (4, 4)]] == [4, 5, 8]


def test_varying_is_checked():
    with pytest.raises(kp.InvalidArgument, match="unknown parameter 'y'"):
        jit(lambda x: x, varying={"y": {0: "n"}})
    with pytest.raises(kp.ShapeError, match="axis 1"):
        jit(lambda x: x, varying={"x": {1: "n"}})(normal(2))
    with pytest.raises(kp.InvalidArgument, match="axis: name"):
        jit(lambda x: x, varying={"x": "n"})(normal(2))


WEIGHTS = kp.quantize(normal(64, 64) / 8, "f32")


def decode(x, past):
    present = []
    for keys in past:
        new = kp.linear(kp.rms_norm(x), WEIGHTS).reshape(1, -1, 4, 16).swapaxes(1, 2)
        present.append(keys := kp.concat([keys, new], 2))
        mixed = kp.attention(new, keys, keys, causal=True).swapaxes(1, 2).reshape(x.shape)
        x = kp.linear(mixed, WEIGHTS, residual=x)
    return x, present


def decoder():
    return jit(slow := counted(decode), varying={"x": {1: "new"}, "past": {2: "past"}}), slow


def test_a_new_length_records_only_the_calls_that_depend_on_it(monkeypatch):
    recorded = []

    def spy(calls, scratch):
        calls = list(calls)
        recorded.extend(call.operation for call in calls)
        return Program(calls, scratch)

    monkeypatch.setattr(stretches, "Program", spy)
    (fast, slow), x = decoder(), normal(1, 1, 64)
    past = [normal(1, 4, 2, 16, seed=layer) for layer in range(2)]
    for _ in range(20):
        del recorded[:]
        wanted, (x, past) = decode(x, past), fast(x, past)
        assert nmse(x, wanted[0]) < 1e-10
        assert nmse(past[1], wanted[1][1]) < 1e-10
    assert recorded == ["concat", "attention"]  # One recording serves both layers.
    assert slow.traces == 1


def test_memory_stays_flat_over_ever_new_shapes():
    fast = jit(lambda x: kp.softmax(x) + 1, varying={"x": {0: "a", 1: "b"}})
    shapes = [(40, 40), *((a, b) for a in range(2, 22) for b in range(2, 22))]

    def held_after(some):
        for shape in some:
            fast(np.ones(shape, np.float32))
        kp.routing.current_route()._choices.clear()  # It has a bound of its own.
        gc.collect()  # That empties Python's free lists.
        return tracemalloc.get_traced_memory()[0]

    held_after(shapes[:20])
    tracemalloc.start()
    try:
        before, after = held_after(shapes[20:200]), held_after(shapes[200:])
    finally:
        tracemalloc.stop()
    assert after - before < 20_000


@pytest.mark.parametrize("name", ["portable", "fallback"])
def test_large_arrays_stay_out_of_the_arena_and_are_let_go(name):
    def function(x, y):
        return (z := x * y), z, z[::2], x

    fast, results = jit(function), []
    with kp.using(name):
        for seed in range(4):
            x = normal(LARGE, seed=seed)
            y = [x, x, normal(LARGE), normal(2 * LARGE)[::2]][seed]
            results.append((fast(x, y), [each.copy() for each in function(x, y)]))
            assert not any(np.shares_memory(results[-1][0][0], z) for z in results[-1][0][1:])
            assert not np.shares_memory(results[-1][0][3], x)
            alive = weakref.ref(x)
            del x, y
            assert alive() is None
        (trace,) = fast._look_up(((normal(LARGE), normal(LARGE)), {})).traces.all
    assert trace.variant.runner._idle[0].arena_bytes == 0
    for found, wanted in results:
        assert all((left == right).all() for left, right in zip(found, wanted, strict=True))


AS_AN_INT = [
    lambda n: isinstance(n, int) + isinstance(n, Integral) + np.isscalar(n) + (type(n) is int),
    lambda n: len(f"{n} {n:03d} {n!r} {(n,)}" + "%d" % n + str(n)),  # noqa: UP031
    lambda n: (n << 2) + (64 >> n) + (n & 3) + (1 | n) + (n ^ 5) + ~n + (+n) + n.bit_length(),
    lambda n: round(n, -1) + math.ceil(n) + math.isqrt(n) + copy.deepcopy(n) + n.real,
    lambda n: n * np.int16(2),
    lambda n: np.array(n) + np.array([n, 1])[0],
    lambda n: np.prod((n, 2)),
    lambda n: np.sqrt(n),
    lambda n: np.arange(n)[-1],
    lambda n: (np.ones(1, np.int8) * n)[0],
    lambda n: np.where(True, np.float16(1), n),
    lambda n: np.full((), n),
]


@pytest.mark.parametrize("use", AS_AN_INT)
def test_a_size_does_what_an_int_does(use):
    def function(x):
        return x + use(x.shape[0])

    fast = jit(function, varying={"x": {0: "n"}})
    for x in (np.ones(n, np.int8) for n in (2, 11, 3)):
        np.testing.assert_array_equal(fast(x), function(x), strict=True)


def test_a_size_that_outgrows_a_dtype_does_not_wrap():
    compare = jit(lambda x: x < x.shape[0], varying={"x": {0: "n"}})
    add = jit(lambda x: x + x.shape[0], varying={"x": {0: "n"}})
    small, large = np.full(3, 200, np.uint8), np.full(300, 200, np.uint8)
    assert (compare(small).any(), compare(large).all(), add(small)[0]) == (False, True, 203)
    with pytest.raises(kp.InvalidArgument, match="300 is out of bounds for uint8"):
        add(large)


def test_errors_give_sizes_as_numbers():
    with pytest.raises(kp.ShapeError, match=r"\(3,\) and \(4,\)"):
        jit(kp.add, varying={"x": {0: "n"}, "y": {0: "m"}})(normal(3), normal(4))
