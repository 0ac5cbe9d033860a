import numpy as np

import kernport as kp
from kernport_graph import arange, jit
from kernport_graph.passes.constant_folding import fold_constants
from kernport_graph.passes.repeats import merge_repeats
from tests.helpers import normal
from tests.plugins.graph.passes.checks import constant, operations

X = normal(3, 8)


def test_calls_on_constants_are_made_once():
    table = constant(8, 3)
    function = lambda x: kp.gemm(x, kp.softmax(kp.exp(table) + 1)[:, ::2])  # noqa: E731
    assert operations(function, X, passes=[fold_constants]) == ["gemm"]


def test_arrays_that_can_change_are_not_constants():
    gain = np.ones(8, np.float32)
    repeated = np.broadcast_to(gain, (3, 8))
    fast = jit(lambda x: (x * kp.neg(gain), x * kp.neg(repeated)))
    fast(X)
    gain[:] = 2
    np.testing.assert_array_equal(fast(X), [-2 * X] * 2)


def test_a_read_only_view_of_an_array_that_the_graph_writes_is_no_constant():
    state = np.zeros(8, np.float32)
    view = state[:]
    view.flags.writeable = False

    def function(x):
        kp.copy(x[0], out=state)
        return x + kp.neg(view)

    np.testing.assert_array_equal(jit(function)(X), X - X[0])


def test_a_small_constant_is_not_grown_into_a_large_one():
    row = constant(1024)
    function = lambda x: kp.gemm(x, kp.multiply(row[:, None], row))  # noqa: E731
    assert operations(function, normal(1, 1024), passes=[fold_constants]) == ["elementwise", "gemm"]


def test_a_chain_of_constants_leaves_one_array():
    steps = np.arange(-12, 12, dtype=np.int8).reshape(8, 3)
    steps.flags.writeable = False
    function = lambda x: kp.gemm(x, kp.multiply(kp.cast(steps, np.float32), 0.1))  # noqa: E731
    assert operations(function, X) == ["linear"]


def test_calls_on_sizes_alone_leave_the_graph():
    def causal(x):
        places = arange(x.shape[0])
        return kp.gemm(kp.cast(kp.less_equal(places, places[:, None]), np.float32), x)

    fast = jit(causal, varying={"x": {0: "length"}})
    graph = fast.graph(X)
    assert [call.operation for call in graph.calls] == ["gemm"]
    for x in X, normal(5, 8):
        np.testing.assert_allclose(fast(x), x.cumsum(0), atol=1e-6)
        assert fast.graph(x) is graph


def test_unread_calls_are_dropped_but_writes_to_arguments_stay():
    def function(x):
        unread = kp.exp(x)
        unread[0] = kp.sum(x)
        x[0] = 1
        return kp.softmax(x)

    assert operations(function, X, passes=[]) == ["copy", "softmax"]


def test_a_repeated_call_is_made_once():
    function = lambda x: kp.gemm(kp.exp(x * 2), kp.exp(x * 2).T)  # noqa: E731
    assert operations(function, X, passes=[merge_repeats]) == ["elementwise"] * 2 + ["gemm"]


def test_a_call_is_no_repeat_once_its_operand_has_changed():
    def function(x):
        before = kp.softmax(x)
        x[:, 0] = 5
        return kp.softmax(x) - before

    assert operations(function, X, passes=[merge_repeats]).count("softmax") == 2


def test_zeros_of_two_signs_are_two_numbers():
    first, second = jit(lambda x: (1 / (x * 0.0), 1 / (x * -0.0)))(X)
    np.testing.assert_array_equal(first, -second)
