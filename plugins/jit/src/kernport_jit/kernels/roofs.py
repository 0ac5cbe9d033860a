"""Measures the most that the hardware can do: loops of nothing but loads, or multiplications."""

from timeit import repeat
from typing import Any

import numpy as np

import kernport as kp
from kernport_jit.kernel import Kernel
from kernport_jit.language import Array, Span, Value, Var, f32, fma, i32, loop, pin, target, u8
from kernport_jit.library import Library
from kernport_jit.runtime.batch import Batch

_STREAMS, _SUMS, _TURNS, _TASKS = 8, 12, 20_000, 255
_RUN_BYTES = 64 * 4099  # Half a gigabyte in all, with no two streams a power of two apart.


@Kernel
def read_memory(task: Value, data: Array, out: Array) -> None:
    total = Var(out.at(task).load(16))
    for start in loop(0, data.shape[2], 16):
        for stream in range(_STREAMS):
            total.value += data.at(stream, task)[Span(start, 16)]
    out.at(task).store(total.value)


@Kernel
def multiply(task: Value, integers: bool, data: Array) -> None:
    """The integer step is the one that 8-bit weights take, with sums of 32 bits."""
    lanes, dot, row = target().lanes, target().dot(8), data.at(task)
    sums = [Var(row.view(i32 if integers else f32)[Span(at, lanes)]) for at in range(_SUMS)]
    weights = dot.operand(row.view(u8).load(lanes * dot.depth)) if integers else row.load(lanes)
    x = dot.spread(row.view(dot.activation), lanes) if integers else weights
    held = Var(weights)
    for _ in loop(_TURNS):
        for each in sums:
            held.value = w = pin(held.value)  # Or the product would be taken once, before the loop.
            each.value = pin(dot.step(each.value, w, x) if integers else fma(w, x, each.value))
    for at, each in enumerate(sums):
        (row + at).store(each.value)


def measure(library: Library) -> dict[str, float]:
    def seconds(kernel: Kernel, *arguments: Any) -> float:
        (batch := Batch(library)).launch(kernel, _TASKS, 1e7, *arguments)
        return min(repeat(batch.replay, number=1, repeat=9))

    isa, data = library.isa, np.zeros((_TASKS, 1024), np.float32)
    memory = (
        kp.HOST.allocate(_STREAMS * _TASKS * _RUN_BYTES)
        .view(np.int32)
        .reshape(_STREAMS, _TASKS, -1)
    )
    memory[:] = 1
    roofs = {"memory": memory.nbytes / seconds(read_memory, memory, data.view(np.int32))}
    products = _TASKS * _TURNS * _SUMS * isa.lanes
    roofs["float32"] = 2 * products / seconds(multiply, False, data)
    if isa.vector_register and (depth := isa.dot(8).depth) <= 4:
        roofs["int8"] = 2 * products * depth / seconds(multiply, True, data)
    return roofs
