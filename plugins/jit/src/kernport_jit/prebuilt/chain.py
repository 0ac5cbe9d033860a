"""Every elementwise expression from one kernel, which holds each primitive compiled on its own.

An expression becomes a table of steps. The kernel runs them in turn over a piece of a row that is
small enough for all their results to stay in the first cache.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np

import kernport as kp
from kernport.primitives import PRIMITIVES
from kernport_jit.kernel import Kernel, encode
from kernport_jit.kernels.elementwise import IDENTITY
from kernport_jit.kernels.formulas import Formula, Walk, apply, as_mask, as_number
from kernport_jit.language import (
    Array,
    Pointer,
    Type,
    Value,
    Var,
    as_value,
    bf16,
    ceil_div,
    f16,
    f32,
    i64,
    loop,
    minimum,
    scratch,
    spans,
    u8,
    u16,
    u32,
    when,
)
from kernport_jit.language.types import boolean, type_of
from kernport_jit.runtime.batch import Batch

MAX_STEPS = 1024

_SCRATCH_FLOATS = 8192
_LONGEST_PIECE = 1024
_NO_ARRAY = -1

# A step is its action, the array that it touches, and up to three operands.
_STEP_WORDS = 5
_MOVES = product(("load", "store"), (f32, f16, bf16, u8, u16, u32, boolean), (True, False))
_ACTIONS: dict[Any, int] = {
    name: code for code, name in enumerate(["alias", "constant", *PRIMITIVES, *_MOVES])
}


@Kernel
def run_chain(task: Value, steps: Array, arrays: Array, width: Value, piece: Value) -> None:
    """`arrays` holds their descriptions. `places` says where each step has left its result."""
    row, first = task // ceil_div(width, piece), task % ceil_div(width, piece) * piece
    count = minimum(width - first, piece)
    buffers, places = scratch(f32, _SCRATCH_FLOATS), scratch(i64, MAX_STEPS)
    for index in loop(steps.shape[0]):
        step = steps.at(index)
        location, stride = Var((buffers + index * piece).location), Var(0)
        places[index] = location.value
        with when(step[1] != _NO_ARRAY):
            array = Array(u8, arrays.data + step[1])
            stride.value = array.strides[as_value(-1)]
            location.value = array.row(row).location + first * stride.value
        target = Pointer.at(location.value, f32)

        def operand(which: int, step: Pointer = step) -> Pointer:
            return Pointer.at(places[step[2 + which]], f32)

        for action, code in _ACTIONS.items():
            with when(step[0] == code):
                if isinstance(action, tuple):
                    direction, element, dense = action
                    outside = target.view(u8 if element == boolean else element).every(
                        None if dense else stride.value
                    )
                    if direction == "load":
                        inside = _inside(buffers + index * piece, element)
                        _apply(as_mask if element == boolean else _same, [outside], inside, count)
                    else:
                        convert = _as_byte if element == boolean else _same
                        _apply(convert, [_inside(operand(0), element)], outside, count)
                    continue
                places[index] = location.value
                if action == "constant":
                    _apply(partial((step + 2).view(f32).__getitem__, 0), [], target, count)
                elif action != "alias":
                    inputs = [operand(which) for which in range(PRIMITIVES[action].arity)]
                    _apply(partial(apply, action), inputs, target, count)


def _inside(buffer: Pointer, element: Type) -> Pointer:
    """Floats are held as float32, and bits that are only copied as they are."""
    return buffer.view(element) if element.kind == "uint" else buffer


def _same(x: Value) -> Value:
    return x


def _as_byte(x: Value) -> Value:
    return as_mask(x).to(u8)


def _apply(
    function: Callable[..., Value], inputs: list[Pointer], out: Pointer, count: Value
) -> None:
    for span in spans(count):
        result = function(*(x[span] for x in inputs))
        out[span] = result if result.type.is_integer else as_number(result)


def launch_chain(batch: Batch, cost: float, formula: Formula, *arrays: kp.Array) -> None:
    """The arrays have one shape, and the last of them is the result."""
    copies_bits = formula.expression is IDENTITY and arrays[0].dtype == arrays[1].dtype
    if not copies_bits and any(array.dtype.kind in "iu" for array in arrays):
        raise kp.Unsupported("no kernel was built for arithmetic on integers")
    if arrays[-1].dtype == np.uint64:
        arrays = tuple(array[..., None].view(np.uint32) for array in arrays)
    *inputs, out = arrays
    steps: list[list[int]] = []
    words: list[int] = []

    def describe(array: kp.Array) -> int:
        start = len(words)
        words.extend(encode([array])[1])
        return start

    def step(action: object, *operands: int, array: kp.Array | None = None) -> int:
        where = _NO_ARRAY if array is None else describe(array)
        steps.append([_ACTIONS[action], where, *operands, 0, 0, 0][:_STEP_WORDS])
        return len(steps) - 1

    def move(direction: str, array: kp.Array) -> tuple[str, Type, bool]:
        element = boolean if array.dtype == bool else type_of(array.dtype)
        return direction, element, Walk.of(array, array.shape[-1]) is Walk.DENSE

    def in_place(array: kp.Array) -> bool:
        return move("load", array)[1:] == (f32, True)

    loaded = [step("alias" if in_place(x) else move("load", x), array=x) for x in inputs]
    result = formula.evaluate(loaded, lambda x: step("constant", *encode([float(x)])[1]), step)
    if in_place(out) and result >= len(loaded):
        steps[result][1] = describe(out)
    else:
        step(move("store", out), result, array=out)
    if len(steps) > MAX_STEPS:
        raise kp.Unsupported(f"the expression has more than {MAX_STEPS} steps")

    width, piece = (
        out.shape[-1],
        min(_LONGEST_PIECE, 1 << (_SCRATCH_FLOATS // len(steps)).bit_length() - 1),
    )
    tables = np.array(steps, np.int64), np.array(words, np.int64)
    batch.keep(arrays)
    batch.pinned = True
    batch.launch(run_chain, out.size // width * -(-width // piece), cost, *tables, width, piece)
