"""Any elementwise expression as one pass over memory. A copy is the simplest expression."""

import operator
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

import kernport as kp
from kernport_jit.kernel import Kernel
from kernport_jit.language import (
    Array,
    Pointer,
    Span,
    Value,
    ceil_div,
    constant,
    exp,
    f32,
    minimum,
    spans,
)
from kernport_jit.runtime.batch import Batch

PRIMITIVES: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "exp": exp,
}

#: `np.nditer` takes 64 operands, `out` among them.
MAX_OPERANDS = 63

_CHUNK = 2048
_IDENTITY = kp.Expression.input(0)
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


class Walk(Enum):
    """How an array's last axis lies in memory."""

    DENSE, REPEATED, STRIDED = range(3)

    @classmethod
    def of(cls, array: kp.Array) -> "Walk":
        if array.strides[-1] == array.itemsize or array.shape[-1] == 1:
            return cls.DENSE
        return cls.STRIDED if array.strides[-1] or array.flags.writeable else cls.REPEATED


@Kernel
def evaluate(
    task: Value, expression: kp.Expression, walks: tuple[Walk, ...], *arrays: Array
) -> None:
    """One chunk of one row. The arrays have one shape, and the last of them is the result."""
    width = arrays[-1].shape[-1]
    row, chunk = divmod(task, ceil_div(width, _CHUNK))
    *inputs, out = (
        (x.row(row) if walk is Walk.DENSE else x.row(row).every(x.strides[-1])) + chunk * _CHUNK
        for x, walk in zip(arrays, walks, strict=True)
    )
    for span in spans(minimum(width - chunk * _CHUNK, _CHUNK), unroll=2):
        values = [_read(x, walk, span) for x, walk in zip(inputs, walks, strict=False)]
        out[span] = expression.evaluate(
            values,
            partial(constant, f32.times(span.lanes)),
            lambda name, *xs: PRIMITIVES[name](*xs),
        )


def _read(x: Pointer, walk: Walk, span: Span) -> Value:
    return x[0].repeat(span.lanes) if walk is Walk.REPEATED else x[span]


def elementwise(batch: Batch, expression: kp.Expression, *arrays: kp.Array) -> None:
    """The last array is the result."""
    # The iterator broadcasts, and merges the axes that follow one another in every array.
    access: Any = [["readonly"]] * (len(arrays) - 1) + [["writeonly"]]
    views = np.nditer(arrays, op_flags=access, order="C").itviews
    views = tuple(view if view.ndim else view[None] for view in views)
    size, width = views[-1].size, views[-1].shape[-1]
    tasks = size // width * -(-width // _CHUNK)
    cost = size * 0.1 * len(arrays) + tasks * 20
    batch.launch(evaluate, tasks, cost, expression, tuple(map(Walk.of, views)), *views)


def as_bits(*arrays: kp.Array) -> tuple[kp.Array, ...]:
    """Arrays of one dtype as unsigned integers, which any kernel can move. Others as they are."""
    if any(array.dtype != arrays[0].dtype for array in arrays):
        return arrays
    return tuple(array.view(_UNSIGNED[array.itemsize]) for array in arrays)


def copy(batch: Batch, x: kp.Array, out: kp.Array) -> None:
    elementwise(batch, _IDENTITY, *as_bits(x, out))


def dense_rows(batch: Batch, x: kp.Array) -> kp.Array:
    """The array itself if its last axis is contiguous, or else a copy whose axis is."""
    if x.strides[-1] == x.itemsize or x.shape[-1] == 1:
        return x
    copy(batch, x, dense := batch.temporary(x.shape, x.dtype))
    return dense
