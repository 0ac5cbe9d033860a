import numpy as np
import pytest

import kernport as kp
from kernport_onnx.importer import import_model
from tests.helpers import normal
from tests.plugins.onnx.written import (
    assert_agrees,
    assert_close,
    model,
    onnxruntime,
    reference,
    reference_operators,
    session,
)

NESTED = """
g (float[n] x, float[n] step, int64 turns) => (float[n] y, float[turns, n] trail) {
    half = Constant<value_float = 0.5>()
    limit = Constant<value_float = 3.0>()
    double = Add(step, step)
    y, trail = Loop(turns, "", x) <body = turn (int64 i, bool going, float[n] now)
        => (bool more, float[n] next, float[n] seen) {
        more = Identity(going)
        peak = ReduceMax<keepdims = 0>(now)
        high = Greater(peak, limit)
        next = If(high) <
            then_branch = shrink () => (float[n] less) { less = Mul(now, half) },
            else_branch = grow () => (float[n] larger) { larger = Add(now, double) }>
        seen = Identity(now)
    }>
}"""

CACHE = """
g (float[1, 4] x, float limit) => (float[n, 4] cache, float[m] joined, seq(float[k]) sums) {
    yes = Constant<value = bool {1}>()
    across = Constant<value_ints = [1]>()
    empty = SequenceEmpty()
    cache, sums = Loop("", yes, x, empty) <
        body = turn (int64 i, bool going, float[n, 4] past, seq(float[k]) list)
        => (bool more, float[n, 4] present, seq(float[k]) longer) {
        present = Concat<axis = 0>(past, x)
        rows = ReduceSum<keepdims = 0>(present, across)
        longer = SequenceInsert(list, rows)
        total = ReduceSum<keepdims = 0>(present)
        more = Less(total, limit)
    }>
    joined = ConcatFromSequence<axis = 0>(sums)
}"""


def nested(x, step, turns):
    trail = []
    for _ in range(turns):
        trail.append(x)
        x = x / 2 if x.max() > 3 else x + 2 * step
    return [x, np.stack(trail)]


def test_an_if_inside_a_loop_reads_outer_values():
    looping = session(NESTED)
    for size, turns in (3, 1), (3, 9), (5, 40), (3, 2):
        feeds = {"x": normal(size), "step": abs(normal(size, seed=1)), "turns": np.array(turns)}
        assert_close(looping.run(None, feeds), nested(*feeds.values()))
    assert not reference_operators(looping, feeds)
    y, trail = looping.run(None, feeds | {"turns": 0})
    assert_close(y, feeds["x"])
    assert trail.shape == (0, 3)


def test_a_loop_grows_a_cache_and_a_sequence():
    growing = session(CACHE)
    for limit, rows in (10, 3), (30, 8), (1, 2):
        feeds = {"x": np.ones((1, 4), np.float32), "limit": float(limit)}
        sums = [np.full(count, 4, np.float32) for count in range(2, rows + 1)]
        wanted = [np.ones((rows, 4), np.float32), np.concatenate(sums), sums]
        assert_close(growing.run(None, feeds), wanted)


def test_a_short_certain_loop_needs_no_python():
    text = """
    g (float[3] x) => (float[3] y, float[4, 3] trail) {
        turns = Constant<value_int = 4>()
        y, trail = Loop(turns, "", x) <body = turn (int64 i, bool going, float[3] now)
            => (bool more, float[3] next, float[3] seen) {
            more = Identity(going)
            next = Add(now, x)
            seen = Neg(next)
        }>
    }"""
    x = normal(3)
    import_model(model(text)).function.compile(x)
    assert_close(session(text).run(None, {"x": x}), [5 * x, -np.float32([[2], [3], [4], [5]]) * x])


def test_branches_may_differ_in_shape_and_the_untaken_may_be_wrong():
    text = """
    g (bool flag, float[n] x) => (float[] y) {
        square = Constant<value_ints = [2, 2]>()
        y = If(flag) <
            then_branch = a () => (float[] folded) { [fold] folded = Reshape(x, square) },
            else_branch = b () => (float[] twice) { twice = Concat<axis = 0>(x, x) }>
    }"""
    cases = (False, 3), (True, 4), (False, 4), (True, 4)
    feeds = [{"flag": np.array(flag), "x": normal(size)} for flag, size in cases]
    branching = assert_agrees(reference, model(text), *feeds)
    with pytest.raises(kp.ShapeError, match="Reshape fold: cannot reshape"):
        branching.run(None, {"flag": True, "x": normal(3)})


SCAN = """
g (float[2] start, float[2, n] x) => (float[2] total, float[2, n] running) {
    total, running = Scan<
        num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        scan_output_axes = [-1], scan_output_directions = [1],
        body = turn (float[2] sum, float[2] item) => (float[2] next, float[2] seen) {
            next = Add(sum, item)
            seen = Identity(next)
        }>(start, x)
}"""


def test_a_scan_runs_backward_along_any_axis():
    scanning = session(SCAN)
    for x in normal(2, 5), normal(2, 50), normal(2, 1):
        running = x[:, ::-1].cumsum(1)[:, ::-1]
        assert_close(scanning.run(None, {"start": [0.0, 0.0], "x": x}), [running[:, 0], running])


def test_the_reference_runs_inside_the_graph_and_its_shapes_may_depend_on_data():
    text = """
    g (float[n] x) => (float[m] y) {
        zero = Constant<value_float = 0.0>()
        first = Constant<value_ints = [0]>()
        positive = Greater(x, zero)
        found = NonZero(positive)
        places = Squeeze(found, first)
        picked = Gather(x, places)
        y = Sqrt(picked)
    }"""
    feeds = [{"x": x} for x in (normal(9), normal(9, seed=1), normal(30), -abs(normal(4)))]
    assert reference_operators(assert_agrees(reference, model(text), *feeds), feeds[0]) == {
        "NonZero"
    }


def test_text_passes_through_a_graph():
    text = """
    g (string[n] a) => (string[n] y, bool[n] same) { y = StringConcat(a, a)  same = Equal(a, y) }"""
    y, same = session(text).run(None, {"a": np.array(["né", ""])})
    assert (y.tolist(), same.tolist()) == (["néné", ""], [False, True])


def test_random_numbers_are_drawn_in_each_run():
    drawing = session("g () => (float[64] y) { y = RandomUniform<shape = [64]>() }")
    assert (drawing.run(None, {})[0] != drawing.run(None, {})[0]).any()


@pytest.mark.slow
def test_onnxruntime_agrees():
    feeds = {"x": normal(3), "step": abs(normal(3, seed=1)), "turns": np.array(9)}
    assert_agrees(onnxruntime, model(NESTED), feeds)
    assert_agrees(onnxruntime, model(CACHE), {"x": abs(normal(1, 4)), "limit": np.array(20, "f")})
    assert_agrees(onnxruntime, model(SCAN), {"start": normal(2), "x": normal(2, 5)})


def test_after_no_turns_a_scans_output_has_the_shape_of_its_parts():
    total, running = session(SCAN).run(None, {"start": [1.0, 2.0], "x": normal(2, 0)})
    assert_close([total, running], [np.float32([1, 2]), normal(2, 0)])


def test_loops_gather_strings():
    graph = """g (string[n, 2] x, string[2] first, int64 turns) => (string[] y, string[] z) {
        last, y = Scan<num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
            body = b (string[2] a, string[2] row) => (string[2] joined, string[2] part) {
                joined = StringConcat(a, row)  part = Identity(joined)
            }>(first, x)
        longest, z = Loop<
            body = b (int64 i, bool c, string[2] a) => (bool d, string[2] joined, string[2] part) {
                d = Identity(c)  joined = StringConcat(a, last)  part = Identity(a)
            }>(turns, "", first)
    }"""
    words = np.array([*"abcdefgh"], object).reshape(4, 2)
    ours = session(graph)
    for count, turns in (3, 2), (1, 40), (2, 0):
        feeds = {"x": words[:count], "first": words[3], "turns": np.array(turns)}
        y, z = ours.run(None, feeds)
        sums = np.cumsum([words[3], *words[:count][::-1]], 0)[1:]
        assert y.tolist() == sums.T.tolist()
        assert z.tolist() == [[*(words[3] + sums[-1] * turn)] for turn in range(turns)]
        assert (z.shape, z.dtype) == ((turns, 2), object)
