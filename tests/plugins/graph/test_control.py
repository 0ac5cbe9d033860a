import numpy as np
import pytest

import kernport as kp
from kernport_graph import TensorList, cond, host_call, jit, labelled, while_loop
from tests.core.stand_in import StandIn
from tests.core.test_profiling import rows_of
from tests.helpers import normal
from tests.plugins.graph.test_jit import counted


def agree(function, *calls, traces=None, **options):
    """The jitted function gives what the plain one does, and writes to its arguments alike."""
    fast = jit(slow := counted(function), **options)
    for arguments in calls:
        mine, theirs = ([np.array(x) for x in arguments] for _ in range(2))
        found, wanted = fast(*mine), function(*theirs)
        if not isinstance(wanted, tuple):
            found, wanted = (found,), (wanted,)
        for left, right in zip([*found, *mine], [*wanted, *theirs], strict=True):
            assert np.shape(left) == np.shape(right)
            np.testing.assert_allclose(left, right, rtol=1e-5, atol=1e-6)
    assert traces is None or slow.traces == traces
    return fast


def test_a_branch_is_chosen_in_each_run():
    def function(x, y):
        return cond(kp.sum(x) > 0, lambda a: a * y, lambda a: kp.exp(a) - y, x + 1) * 2

    x = abs(normal(5))
    agree(function, (x, x), (-x, x), (x, -x), traces=1)


def test_branches_may_differ_in_shape_and_in_rank():
    def function(x, flag):
        return cond(flag, lambda: x[:2] * 2, lambda: x) + 1, cond(flag, lambda: x, lambda: x[None])

    agree(function, *[(normal(5), flag) for flag in (True, False, True, False)], traces=2)


def test_an_error_in_a_branch_is_raised_only_if_it_is_taken():
    fast = jit(lambda x, flag: cond(flag, lambda: x + 1, lambda: x.reshape(7)))
    assert fast(np.zeros(2), np.array(True)).tolist() == [1, 1]
    with pytest.raises(kp.ShapeError, match="cannot reshape"):
        fast(np.zeros(2), np.array(False))


def test_a_branch_in_a_loop_reads_outer_values():
    def function(x, turns):
        outer = kp.tanh(x)

        def body(state):
            turn, y = state
            return turn + 1, cond(kp.sum(y) > 0, lambda: y - outer * outer, lambda: y + x * x)

        return while_loop(lambda state: state[0] < turns, body, (0, x))

    agree(function, *[(normal(4, seed=n), n) for n in (3, 0, 1, 9)], traces=1)


def test_a_loop_s_state_may_grow():
    def function(x, turns):
        def body(state):
            return state[0] + 1, kp.concat([state[1], x * kp.sum(state[1])]) * 0.5 + 1

        return while_loop(lambda state: state[0] < turns, body, (0, x[:0]))[1] * 2

    agree(function, *[(normal(2), n) for n in (4, 7, 2, 3)], traces=1)
    agree(function, *[(normal(2), n) for n in (0, 1, 5, 0, 6)])


def test_lists_make_a_kv_cache():
    def decode(x, turns):
        def body(state):
            turn, x, keys, outputs = state
            keys.append(kp.tanh(x))
            k = keys.concatenate(axis=2)
            outputs.append(x := kp.attention(x, k, k) + x * 0.5)
            return turn + 1, x, keys, outputs

        state = while_loop(lambda s: s[0] < turns, body, (0, x, TensorList(), TensorList([x])))
        return state[2].concatenate(2), state[3].stack()

    agree(decode, *[(normal(1, 2, 1, 8, seed=n), n) for n in (4, 9, 3)], traces=1)


def test_lists_cross_the_edge_of_a_function_as_copies():
    @jit
    def extend(items, x):
        items.append(x * 2)
        return items

    first = TensorList([np.ones(2)])
    assert extend(extend(first, np.ones(2)), np.ones(2) * 3).stack(1).tolist() == [[1, 2, 6]] * 2
    assert len(first) == 1
    with pytest.raises(kp.InvalidArgument, match="pass it in"):
        jit(lambda x: first.append(x))(np.ones(2))
    with pytest.raises(kp.InvalidArgument, match="empty list"):
        TensorList().stack()


@pytest.mark.parametrize("width", [4, 1 << 13])
def test_a_loop_writes_to_outer_arrays(width):
    def function(cache, x, turns):
        def body(at):
            kp.scatter_rows((x * at.astype("f"))[None], at[None], out=cache)
            return at + 1

        return while_loop(lambda at: at < turns, body, 0), cache + 1

    agree(function, *[(normal(5, width), normal(width), n) for n in (2, 5, 0)], traces=1)


def test_a_host_call_s_shape_may_depend_on_data():
    def function(x):
        (places,) = host_call(np.nonzero, x > 0)
        chosen = kp.gather_rows(x[:, None], places)
        return kp.exp(chosen) / chosen.shape[0], chosen.shape[0]

    agree(function, *[(np.arange(9, dtype="f") - n,) for n in (2, 4, 6, 0)], traces=1)
    agree(function, *[(np.arange(9, dtype="f") - n,) for n in (9, 7, 3, 9)])


def test_a_run_that_meets_other_shapes_midway_writes_once():
    total = np.zeros(1)

    def function(x, count):
        count += 1
        kp.add(total, 1, out=total)
        kept = host_call(lambda x: x[x > 0], x)
        return kept * len(kept)

    agree(function, *[(np.arange(5.0) - n, [0.0]) for n in (0, 1, 2, 0, 1)], traces=3)
    assert total == 10


def test_a_host_call_that_declares_its_result_is_not_run_while_tracing():
    seen = []

    def sort(x):
        seen.append(x)
        return np.sort(x)

    fast = jit(lambda x: host_call(sort, -x, returns=(x.shape, x.dtype)) * 2)
    assert fast(np.arange(3.0)).tolist() == [-4, -2, 0]
    assert len(seen) == 1
    with pytest.raises(kp.ShapeError, match=r"host sort gave float64 \(3,\)"):
        jit(lambda x: host_call(sort, x, returns=((2,), x.dtype)))(np.arange(3.0))


def test_a_host_call_that_never_repeats_itself_still_gives_a_result():
    lengths = iter(range(1, 99))
    fast = jit(lambda x: len(host_call(lambda: np.ones(next(lengths)))) * x)
    assert fast(np.ones(1)) == next(lengths) - 1


def test_host_calls_pass_strings_along():
    fast = jit(lambda s: host_call(lambda t: t.astype(float), host_call(np.flip, s)[1:]) + 1)
    assert fast(np.array(["1", "2", "3"], object)).tolist() == [3, 2]
    with pytest.raises(kp.DTypeError, match="real numbers"):
        jit(kp.exp)(np.array(["1"]))


def test_labels_show_in_errors_printing_and_profiles():
    @jit
    def function(x, y):
        with labelled("outer"), labelled("inner"):
            return cond(kp.sum(x) > 0, lambda: host_call(np.sort, x), lambda: -x) + y

    with pytest.raises(kp.ShapeError, match=r"^outer/inner: shapes"):
        function(np.ones(2), np.ones(3))
    with pytest.raises(kp.Unsupported, match="outer/inner needs Python"):
        function.compile(np.ones(2), np.ones(2))
    with kp.using("fallback"), kp.profile() as profile:
        function(np.ones(2), np.ones(2))
        text = str(function.graph(np.ones(2), np.ones(2)))
    assert "host sort" in rows_of(profile)
    assert all(part in text for part in ("# fallback  outer/inner", "then():", "host sort(t0)"))


def test_an_error_in_a_replay_names_its_call():
    @jit
    def function(x, near, far):
        for name, indices in ("near", near), ("far", far), ("last", near):
            with labelled(name):
                x = x[indices]
        return x

    arguments = normal(4, 3), np.array([1, 0])
    with pytest.raises(kp.OutOfRange, match=r"^far: "):
        function(*arguments, np.array([0, 2]))
    with kp.profile(by_label=True) as profile:
        assert (function(*arguments, np.array([0, 1])) == normal(4, 3)[:2]).all()
    assert "far: gather_rows" in rows_of(profile)


def test_a_loop_works_on_one_copy_of_its_state():
    def function(cache, turns):
        def body(state):
            at, cache = state
            kp.scatter_rows(cache[at][None] * 2, at[None] + 1, out=cache)
            return at + 1, cache

        return while_loop(lambda state: state[0] < turns, body, (0, cache))[1]

    agree(function, *[(normal(5, 1 << 12), n) for n in (2, 4, 0)], traces=1)
    with pytest.raises(kp.InvalidArgument, match="same structure"):
        jit(lambda x: while_loop(lambda _: x[0] > 0, lambda s: (s, s), x))(np.ones(1))


def test_nested_loops_with_sizes_that_vary():
    def function(x, turns):
        def outer(state):
            turn, total, rows = state
            inner = while_loop(lambda s: s[0] <= turn, lambda s: (s[0] + 1, s[1] + x), (0, total))
            rows.append(inner[1] / x.shape[0])
            return turn + 1, inner[1] * 0.5, rows

        return while_loop(lambda s: s[0] < turns, outer, (0, x, TensorList()))[2].stack(1) + 1

    calls = [(normal(n), turns) for n, turns in [(3, 2), (6, 4), (2, 5)]]
    agree(function, *calls, traces=1, varying={"x": {0: "n"}})


def test_nodes_run_on_a_device():
    def function(x):
        items = TensorList([x])
        y = while_loop(lambda y: kp.sum(y) < 50, lambda y: host_call(np.sort, y * 2), abs(x))
        items.append(cond(kp.max(x) > 0, lambda: y + 1, lambda: y))
        return items.stack()

    with kp.using(backend := StandIn()):
        found = jit(function)(kp.to_device(normal(6), backend.device))
    assert found.device is backend.device
    np.testing.assert_allclose(np.asarray(found), function(normal(6)), rtol=1e-6)
