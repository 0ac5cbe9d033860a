"""Elementwise operations as data, so that one backend method covers them and all their fusions."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from kernport.errors import InvalidArgument, unknown
from kernport.primitives import PRIMITIVES

T = TypeVar("T")

_interned: WeakValueDictionary[tuple[Any, ...], "Expression"] = WeakValueDictionary()


class Expression:
    """A formula over numbered inputs, such as `Expression.input(0) * 2 + Expression.input(1)`.

    Equal formulas are one object, so they hash in constant time and share their subterms.
    """

    name: str
    operands: tuple[Any, ...]
    arity: int
    #: How many terms it would have if it were written out, repeats and all.
    size: int

    def __new__(cls, name: str, *operands: Any) -> "Expression":
        size = 1
        if name == "input":
            arity = operands[0] + 1
        elif name == "constant":
            arity, operands = 0, (float(operands[0]).hex(),)  # As text, -0.0 differs from 0.0.
        elif name in PRIMITIVES and PRIMITIVES[name].arity == len(operands):
            operands = tuple(x if isinstance(x, cls) else cls("constant", x) for x in operands)
            arity = max(operand.arity for operand in operands)
            size += sum(operand.size for operand in operands)
        elif name in PRIMITIVES:
            raise InvalidArgument(f"{name} does not take {len(operands)} operands")
        else:
            raise InvalidArgument(unknown("primitive", name, PRIMITIVES))
        expression = super().__new__(cls)
        expression.name, expression.operands = name, operands
        expression.arity, expression.size = arity, size
        return _interned.setdefault((name, *operands), expression)

    @classmethod
    @lru_cache(256, typed=True)
    def input(cls, index: int) -> "Expression":
        if index < 0:
            raise InvalidArgument(f"inputs are numbered from 0, not {index}")
        return cls("input", index)

    def evaluate(
        self, inputs: Sequence[T], constant: Callable[[float], T], apply: Callable[..., T]
    ) -> T:
        """Compute each subterm once; `apply(name, *values)` computes one primitive."""
        known: dict[Expression, T] = {}
        pending = [self]
        while pending:
            term = pending.pop()
            if term in known:
                continue
            if term.name == "input":
                known[term] = inputs[term.operands[0]]
            elif term.name == "constant":
                known[term] = constant(float.fromhex(term.operands[0]))
            elif missing := [operand for operand in term.operands if operand not in known]:
                pending += [term, *reversed(missing)]
            else:
                known[term] = apply(term.name, *(known[operand] for operand in term.operands))
        return known[self]

    @lru_cache(1024)  # noqa: B019  Expressions are interned, and refer to nothing large.
    def parametrized(self) -> tuple["Expression", tuple[float, ...]]:
        """The formula with a further input for each use of a constant, and those constants.

        Formulas that differ only in their constants can then share one kernel. No compiler sees
        them, so a division by a power of two becomes here the product that gives the same bits.
        """
        constants: list[float] = []

        def lifted(term: Expression | float) -> Expression:
            if isinstance(term, Expression):
                return term
            constants.append(term)
            return Expression.input(self.arity + len(constants) - 1)

        def apply(name: str, *terms: Expression | float) -> Expression:
            if name == "divide" and isinstance(by := terms[1], float) and _inverts_exactly(by):
                name, terms = "multiply", (terms[0], 1 / by)
            return Expression(name, *map(lifted, terms))

        inputs: list[Expression | float] = [*map(Expression.input, range(self.arity))]
        return lifted(self.evaluate(inputs, float, apply)), tuple(constants)

    def __call__(self, *inputs: "Expression") -> "Expression":
        """The formula with other formulas in place of its inputs."""
        return _composed(self, inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        operands = map(float.fromhex, self.operands) if self.name == "constant" else self.operands
        return Expression, (self.name, *operands)

    def __repr__(self) -> str:
        steps: list[str] = []

        def step(name: str, *operands: str) -> str:
            steps.append(f"t{len(steps)} = {name}({', '.join(operands)})")
            return f"t{len(steps) - 1}"

        result = self.evaluate([f"x{index}" for index in range(self.arity)], repr, step)
        return f"Expression({'; '.join(steps) or result})"

    def __add__(self, other: "Expression | float") -> "Expression":
        return Expression("add", self, other)

    def __radd__(self, other: float) -> "Expression":
        return Expression("add", other, self)

    def __sub__(self, other: "Expression | float") -> "Expression":
        return Expression("subtract", self, other)

    def __rsub__(self, other: float) -> "Expression":
        return Expression("subtract", other, self)

    def __mul__(self, other: "Expression | float") -> "Expression":
        return Expression("multiply", self, other)

    def __rmul__(self, other: float) -> "Expression":
        return Expression("multiply", other, self)

    def __truediv__(self, other: "Expression | float") -> "Expression":
        return Expression("divide", self, other)

    def __rtruediv__(self, other: float) -> "Expression":
        return Expression("divide", other, self)

    def __neg__(self) -> "Expression":
        return Expression("negative", self)


def _inverts_exactly(number: float) -> bool:
    """Whether it and its reciprocal are normal powers of two in float32."""
    return abs(math.frexp(number)[0]) == 0.5 and 2.0**-126 <= abs(number) <= 2.0**126


@lru_cache(1024)
def _composed(outer: Expression, inputs: tuple[Expression, ...]) -> Expression:
    """The layers of a network ask for the same few."""
    return outer.evaluate(inputs, partial(Expression, "constant"), Expression)
