"""A call that has come before skips the checks, and must still mean what the first one meant."""

import gc
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest

import kernport as kp
from tests.helpers import nmse, normal


def warmed(function, *arguments, **options):
    for _ in range(3):
        result = function(*arguments, **options)
    return result


def test_the_third_call_is_not_planned_again():
    warmed(kp.softmax, normal(3, 11))
    with patch.object(kp.operations.normalization, "dispatch", side_effect=AssertionError):
        assert kp.softmax(normal(3, 11, seed=1)).sum() == pytest.approx(3)


def test_one_array_twice_may_be_two_next_time():
    x, y = normal(13), normal(13, seed=1)
    warmed(kp.subtract, x, x)
    assert (kp.subtract(x, y) == x - y).all()


def test_out_may_change_from_apart_to_the_same_to_overlapping():
    row = np.arange(40, dtype=np.float32)
    warmed(kp.add, row[:30], 1, out=np.empty(30, np.float32))
    assert (warmed(kp.add, (same := row[:30]), 1, out=same) == np.arange(3, 33)).all()
    wanted = row[:30] + 1
    assert (kp.add(row[:30], 1, out=row[5:35]) == wanted).all()
    row.flags.writeable = False
    with pytest.raises(kp.InvalidArgument, match="read-only"):
        kp.add(wanted, 1, out=row[:30])


def test_equal_numbers_of_other_kinds_are_told_apart():
    x = np.ones(5, np.float32)
    assert [np.signbit(warmed(kp.multiply, x, zero)[0]) for zero in (0.0, -0.0)] == [False, True]
    warmed(kp.softmax, x, 0)
    with pytest.raises(kp.DTypeError):
        kp.softmax(x, 0.0)


def test_swapped_and_unaligned_arrays_are_read_afresh():
    for seed in range(4):
        x = normal(17, seed=seed)
        unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1)
        for same in x, x.astype(">f4"), unaligned:
            assert (kp.neg(same) == -x).all()


def test_indices_are_still_checked():
    table = normal(5, 8)
    warmed(kp.gather_rows, table, np.array([1, 4]))
    with pytest.raises(kp.OutOfRange):
        kp.gather_rows(table, np.array([1, 5]))


def test_results_keep_their_kind():
    x = normal(9, 20)
    assert type(warmed(kp.sum, x)) is np.float32
    assert warmed(kp.exp, x.T).flags.f_contiguous
    values, indices = warmed(kp.top_k, x, 2)
    assert (values == np.take_along_axis(x, indices, 1)).all()


def test_weights_are_freed_and_their_successors_are_not_mistaken_for_them():
    x = normal(32)
    for seed in range(20):
        w = kp.quantize(matrix := normal(8, 32, seed=seed), "f32")
        assert nmse(warmed(kp.linear, x, w), matrix @ x) < 1e-10
        packed = [
            weakref.ref(each) for each in w._prepared.values() if isinstance(each, np.ndarray)
        ]
        del w
        gc.collect(0)
        assert [each() for each in packed] == [None] * len(packed)


def test_threads_share_a_shortcut_but_not_its_temporaries():
    b, inputs = normal(90, 80), [normal(70, 90, seed=seed) for seed in range(8)]
    wanted = [kp.gemm(a, b) for a in inputs]
    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_array_equal(
            list(pool.map(lambda a: kp.gemm(a, b), inputs * 50)), wanted * 50
        )


def test_anything_with_dlpack_comes_in():
    class Exporter:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    x = normal(6)
    wanted = -x
    kp.neg(Exporter(x), out=Exporter(x))
    assert (x == wanted).all()


def test_a_freed_argument_is_not_mistaken_for_the_next_at_its_address():
    x = np.zeros(5, np.float32)
    for number in range(1000, 1040):
        for _ in range(3):
            assert kp.add(x, int(str(number)))[0] == number


def test_a_call_with_very_many_arguments_is_still_right():
    for seed in range(4):
        parts = [normal(1, 1, 1, 3, seed=seed * 100 + index) for index in range(100)]
        w = kp.quantize(normal(8, 3), "f32")
        assert nmse(kp.shared_linear(parts[0], *[w] * 600)[-1], parts[0] @ normal(8, 3).T) < 1e-10
        np.testing.assert_array_equal(kp.concat(parts, 3), np.concatenate(parts, 3))


def test_repeated_calls_keep_no_references():
    x, indices = normal(5, 8), np.array([1, 4])
    warmed(kp.gather_rows, x, indices)
    before = sys.getrefcount(x), sys.getallocatedblocks()
    for _ in range(2000):
        kp.gather_rows(x, indices)
    assert sys.getrefcount(x) == before[0]
    assert sys.getallocatedblocks() < before[1] + 500


@pytest.mark.skipif(sys.platform == "win32", reason="its files are not sparse")
@pytest.mark.parametrize(
    "call",
    [
        lambda table: kp.sum(table[::10_000_000, 0]),
        lambda table: kp.subtract(table[::10_000_000, 0], table[::10_000_000, 1]),
        lambda table: kp.multiply(view := table[::-10_000_000], view),
        lambda table: kp.maximum(view := table[::10_000_000, :4], 2, out=view),
        lambda table: kp.gemm(table[::10_000_000].T, table[::10_000_000]),
        lambda table: kp.gather_rows(table, np.arange(0, len(table), 10_000_000)),
    ],
)
def test_memory_follows_the_elements_that_are_used_and_not_their_span(call, tmp_path):
    table = np.asarray(np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(10**8, 250)))
    table[::10_000_000] = normal(10, 250)
    first = np.array(call(table))
    tracemalloc.start()
    try:
        for _ in range(3):
            np.testing.assert_array_equal(call(table), first)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_a_shortcut_recorded_on_a_large_array_neither_keeps_nor_reads_it():
    x, other = normal(600, 600), normal(600, 600, seed=1)
    warmed(kp.exp, x, out=(out := np.empty_like(x)))
    watchers = weakref.ref(x), weakref.ref(out)
    del x, out
    assert [each() for each in watchers] == [None, None]
    with patch.object(kp.operations.arithmetic, "dispatch", side_effect=AssertionError):
        assert nmse(kp.exp(other, out=np.empty_like(other)), np.exp(other)) < 1e-10


def test_a_large_array_that_is_passed_twice_gets_a_shortcut_for_any_two():
    x, other = normal(600, 600), normal(600, 600, seed=1)
    warmed(kp.subtract, x, x)
    with patch.object(kp.operations.arithmetic, "dispatch", side_effect=AssertionError):
        np.testing.assert_array_equal(kp.subtract(x, other), x - other)
