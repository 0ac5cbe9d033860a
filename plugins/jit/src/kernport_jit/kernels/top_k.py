"""The places of the k largest values of each row, by a heap that lives in the result itself."""

import kernport as kp
from kernport_jit.kernel import Kernel
from kernport_jit.kernels.elementwise import dense_result, dense_rows
from kernport_jit.language import (
    Array,
    Pointer,
    Span,
    Value,
    Var,
    any_lane,
    i32,
    i64,
    loop,
    loop_while,
    minimum,
    target,
    when,
    where,
)
from kernport_jit.runtime.batch import Batch

MAX_LENGTH = _LAST_PLACE = (1 << 32) - 1


@Kernel
def top_k_row(row: Value, x: Array, out: Array) -> None:
    """The heap's root is the least that is kept, and most vectors hold nothing that beats it."""
    values, heap, length, k = x.row(row), out.row(row), x.shape[-1], out.shape[-1]
    for index in loop(k):
        heap[index] = _key(values, index)
    for step in loop(k // 2):
        _sink(heap, k // 2 - 1 - step, heap[k // 2 - 1 - step], k)

    lanes, bar = 2 * target().lanes, Var(values[_place(heap[0])])
    for start in loop(k, length, lanes):
        promising = Var(start + lanes > length)
        with when(~promising.value):
            promising.value = any_lane(~(values[Span(start, lanes)] <= bar.value))
        with when(promising.value):
            for index in loop(start, minimum(start + lanes, length)):
                with when(~(values[index] <= bar.value)), when(_key(values, index) > heap[0]):
                    _sink(heap, 0, _key(values, index), k)
                    bar.value = values[_place(heap[0])]

    for step in loop(k):
        last, least = k - 1 - step, heap[0]
        _sink(heap, 0, heap[last], last)
        heap[last] = _place(least)


def _key(values: Pointer, index: Value) -> Value:
    """An integer that orders by value, with NaN on top, and then puts earlier places first."""
    value = values[index] + 0.0  # Makes the two zeros one.
    bits = where(value != value, 0x7FFF_FFFF, value.view(i32))
    return (bits ^ (bits >> 31 & 0x7FFF_FFFF)).to(i64) << 32 | _LAST_PLACE - index


def _place(key: Value) -> Value:
    return _LAST_PLACE - (key & _LAST_PLACE)


def _sink(heap: Pointer, start: Value | int, key: Value, size: Value) -> None:
    at = Var(start)
    sinking = Var(2 * at.value + 1 < size)
    for _ in loop_while(lambda: sinking.value):
        left = 2 * at.value + 1
        right = minimum(left + 1, size - 1)
        child = left + ((heap[right] < heap[left]).to(i64))
        sinking.value = heap[child] < key
        with when(sinking.value):
            heap[at.value], at.value = heap[child], child
            sinking.value = 2 * child + 1 < size
    heap[at.value] = key


def top_k(batch: Batch, x: kp.Array, axis: int, out: kp.Array) -> None:
    x = dense_rows(batch, x.swapaxes(axis, -1))
    with dense_result(batch, out.swapaxes(axis, -1)) as result:
        batch.launch(top_k_row, x.size // x.shape[-1], x.size * 0.2 + out.size * 100, x, result)
