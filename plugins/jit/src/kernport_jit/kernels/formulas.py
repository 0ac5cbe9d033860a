"""Elementwise expressions inside kernels: on their own, or as the last step of another kernel."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any, TypeVar

import kernport as kp
from kernport_jit.kernel import Parametric
from kernport_jit.language import (
    Array,
    Operand,
    Pointer,
    Span,
    Type,
    Value,
    constant,
    f32,
    floor,
    functions,
    i32,
    i64,
    largest,
    rint,
    smallest,
    sqrt,
    u32,
    where,
)

T = TypeVar("T")

PRIMITIVES: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "absolute": abs,
    "reciprocal": lambda x: 1.0 / x,
    "sqrt": sqrt,
    "rint": rint,
    "floor": floor,
    "minimum": smallest,
    "maximum": largest,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "where": where,
    **{
        name: getattr(functions, name)
        for name in [
            "power",
            "exp",
            "log",
            "sin",
            "cos",
            "tanh",
            "erf",
            "sigmoid",
            "softplus",
            "silu",
            "gelu",
            "gelu_tanh",
        ]
    },
}

#: What NumPy's arithmetic means for truth values.
_LOGIC: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(["add", "maximum"], operator.or_),
    **dict.fromkeys(["multiply", "minimum"], operator.and_),
}


def apply(name: str, *operands: Value, number: Type = f32) -> Value:
    """Truth values stay masks until arithmetic needs them as numbers."""
    if name in _LOGIC and all(x.type.kind == "bool" for x in operands):
        return _LOGIC[name](*operands)
    conditions = int(name == "where")
    numbers = (as_number(x, number) for x in operands[conditions:])
    return PRIMITIVES[name](*map(as_mask, operands[:conditions]), *numbers)


def as_mask(x: Value) -> Value:
    return x if x.type.kind == "bool" else x != 0


def as_number(x: Value, number: Type = f32) -> Value:
    """A float is cut to an integer, which wraps. One too large to cut gives the lowest there is."""
    if x.type.kind == "bool":
        return where(x, constant(number, 1), 0)
    if x.type.kind == "float" and number.is_integer:
        wide = i64 if number.bits == 64 or number == u32 else i32
        limit = 2.0 ** (wide.bits - 1)
        x = where(abs(x) < limit, x, -limit).to(wide)
    return x.to(number)


class Walk(Enum):
    """How an array's last axis lies in memory."""

    DENSE, REPEATED, STRIDED = range(3)

    @classmethod
    def of(cls, array: kp.Array, width: int) -> "Walk":
        if width == 1 or (array.strides[-1] == array.itemsize and array.shape[-1] > 1):
            return cls.DENSE
        return cls.STRIDED if array.strides[-1] and array.shape[-1] > 1 else cls.REPEATED


@dataclass(frozen=True)
class Formula(Parametric):
    """An expression and what it needs to know of its arrays, the last of which is the result.

    Its constants are the `numbers`, which the expression takes as its last inputs.
    """

    expression: kp.Expression
    walks: tuple[Walk, ...]
    booleans: tuple[bool, ...]

    @classmethod
    def of(cls, expression: kp.Expression, arrays: Sequence[kp.Array]) -> "Formula":
        walks = tuple(Walk.of(array, arrays[-1].shape[-1]) for array in arrays)
        expression, numbers = expression.parametrized()
        kinds = {array.dtype.kind for array in arrays} - {"b"}
        if kinds and kinds <= {"i", "u"}:
            numbers = tuple(map(int, numbers))
        return cls(numbers, expression, walks, tuple(array.dtype == bool for array in arrays))

    def evaluate(
        self, inputs: Sequence[T], number: Callable[[Any], T], apply: Callable[..., T]
    ) -> T:
        """As `Expression.evaluate`."""
        return self.expression.evaluate([*inputs, *map(number, self.numbers)], number, apply)


class ResultRow:
    """One row of a formula's arrays, from some column on. The inputs broadcast to the result."""

    def __init__(
        self, formula: Formula, arrays: Sequence[Array], starts: Sequence[Pointer]
    ) -> None:
        self._formula, self._arrays, self._starts = formula, arrays, starts

    @classmethod
    def at(
        cls, formula: Formula, arrays: Sequence[Array], row: Value, column: Operand
    ) -> "ResultRow":
        starts = []
        for array, walk in zip(arrays, formula.walks, strict=True):
            start = array.row(row, like=arrays[-1])
            start = start.every(array.strides[-1]) if walk is Walk.STRIDED else start
            starts.append(start if walk is Walk.REPEATED else start + column)
        return cls(formula, arrays, starts)

    def below(self, rows: Value) -> "ResultRow":
        """For arrays that all have the result's shape."""
        pairs = zip(self._starts, self._arrays, strict=True)
        starts = [start.after(rows * array.strides[-2]) for start, array in pairs]
        return ResultRow(self._formula, self._arrays, starts)

    def store(self, span: Span, *computed: Value) -> None:
        """Values that the kernel has computed come before the arrays among the inputs."""
        walks, booleans = self._formula.walks, self._formula.booleans
        *inputs, out = self._starts
        elements = [x.element for x, flag in zip(self._starts, booleans, strict=True) if not flag]
        number = elements[0] if elements and all(each.is_integer for each in elements) else f32
        values = [as_number(each, number) for each in computed]
        for start, walk, boolean in zip(inputs, walks, booleans, strict=False):
            value = start[0].repeat(span.lanes) if walk is Walk.REPEATED else start[span]
            values.append(value != 0 if boolean else as_number(value, number))

        def spread(x: Value) -> Value:
            return as_number(x, number).repeat(span.lanes)

        result = self._formula.evaluate(values, spread, partial(apply, number=number))
        result = as_mask(result) if booleans[-1] else result
        out[span] = as_number(result, out.element if out.element.is_integer else f32)
