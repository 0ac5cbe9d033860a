"""Elementwise calls, in the forms in which passes compare and combine them."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kernport import Array, Expression, primitives
from kernport.dtypes import DType, is_float, promote
from kernport.dtypes import precision as float_precision
from kernport_graph.passes.rewriter import Node, Rewriter

X, Y, Z = map(Expression.input, range(3))

SUMS, PRODUCTS = (X + Y, Y + X), (X * Y, Y * X)

BOOL = np.dtype(bool)


class Formula(NamedTuple):
    expression: Expression
    operands: Sequence[Array]

    @classmethod
    def of(cls, node: Node) -> "Formula":
        """Of an `elementwise` or a `copy`."""
        return cls(X if node.operation == "copy" else node.arguments[0], node.operands)

    def emit(self, graph: Rewriter, like: Node) -> Array:
        return graph.emit("elementwise", (self.expression, *self.operands), like.shape, like.dtype)


class Inputs:
    """Numbers the operands of a new formula. Equal ones share a number."""

    def __init__(self, graph: Rewriter) -> None:
        self._graph = graph
        self.operands: list[Array] = []
        self._terms: dict[Hashable, Expression] = {}

    def __call__(self, x: Array) -> Expression:
        if (key := self._graph.key(x)) not in self._terms:
            self._terms[key] = Expression.input(len(self.operands))
            self.operands.append(x)
        return self._terms[key]


def is_number(graph: Rewriter, x: Any) -> bool:
    return graph.is_constant(x) and is_float(x.dtype) and x.size > 0 and _is_one_element(x)


def _is_one_element(x: Array) -> bool:
    return all(size == 1 or not stride for size, stride in zip(x.shape, x.strides, strict=True))


def with_numbers(graph: Rewriter, node: Node | None) -> Formula | None:
    """A floating-point elementwise call, with its constant numbers written into the expression.

    That is the form to compare. Calls keep their numbers as operands, and so share kernels.
    """
    if node is None or node.operation != "elementwise" or not is_float(node.dtype):
        return None
    inputs, (expression, operands) = Inputs(graph), Formula.of(node)
    terms = [
        Expression("constant", x.flat[0]) if is_number(graph, x) else inputs(x) for x in operands
    ]
    expression, dtypes = expression(*terms), tuple(x.dtype for x in inputs.operands)
    if not dtypes or precision(node.dtype, *dtypes) != precision_of(node):
        return None
    faithful = result_type(expression, dtypes, precision_of(node)) is not None
    return Formula(expression, inputs.operands) if faithful else None


def precision_of(node: Node) -> DType:
    return precision(node.dtype, *(x.dtype for x in node.operands))


def precision(result: DType, *operands: DType) -> DType:
    """What a call computes in. For int64 with uint64, which no integer holds, `object`."""
    if (number := float_precision(result, *operands)) is not None:
        return number
    return np.dtype(object) if is_float(number := promote(result, *operands)) else number


@lru_cache(1024)
def result_type(expression: Expression, dtypes: tuple[DType, ...], number: DType) -> DType | None:
    """`number` or bool, if every step gives one of those. Else inlining could change a step.

    By NumPy's rules `where(x > 0, 1, 2)` is an integer until it is stored.
    """

    def step(name: str, *operands: Any) -> Any:
        if np.result_type(result := primitives.apply(name, *operands)) not in (number, BOOL):
            raise TypeError
        return result

    samples: list[Any] = [np.ones((), BOOL if dtype == BOOL else number) for dtype in dtypes]
    try:
        with np.errstate(all="ignore"):
            return np.result_type(expression.evaluate(samples, primitives.weak, step))
    except (TypeError, ValueError):
        return None


def number_of(term: Expression) -> float | None:
    return float.fromhex(term.operands[0]) if term.name == "constant" else None


def polynomial(term: Expression, variable: Expression) -> list[float] | None:
    """The coefficients, from the constant one up, if the term is a polynomial in a subterm."""
    if term is variable:
        return [0.0, 1.0]
    if (number := number_of(term)) is not None:
        return [number]
    if term.name not in ("add", "multiply", "divide") or term.size > variable.size * 8 + 16:
        return None
    left, right = (polynomial(operand, variable) for operand in term.operands)
    if left is None or right is None:
        return None
    if term.name == "divide":
        return [each / right[0] for each in left] if len(right) == 1 and right[0] else None
    if term.name == "multiply":
        return [*map(float, np.convolve(left, right))]
    return [
        sum(each[at] for each in (left, right) if at < len(each))
        for at in range(max(len(left), len(right)))
    ]


def factor_of(formula: Formula | None) -> float | None:
    """The finite number by which a formula multiplies its one operand, if that is all it does."""
    match formula and polynomial(formula.expression, X):
        case [0, factor] if np.isfinite(factor):
            return float(factor)
    return None
