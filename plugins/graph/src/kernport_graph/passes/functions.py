"""Recognises gelu and silu in their written-out forms, and powers that are products."""

import math
from collections.abc import Iterator
from functools import lru_cache, partial, reduce

import numpy as np

from kernport import Array, Expression
from kernport.operations.arithmetic import SIMPLE_POWERS
from kernport_graph.passes.formulas import Formula, X, number_of, polynomial, with_numbers
from kernport_graph.passes.rewriter import Node, Rewriter

_TANH_FACTOR = math.sqrt(2 / math.pi)

#: Each is `x * (offset + gate(polynomial)) * factor`: its name, polynomial, offset and factor.
_GATED: dict[str, tuple[str, list[float], float, float]] = {
    "erf": ("gelu", [0, math.sqrt(0.5)], 1, 0.5),
    "tanh": ("gelu_tanh", [0, _TANH_FACTOR, 0, 0.044715 * _TANH_FACTOR], 1, 0.5),
    "sigmoid": ("silu", [0, 1], 0, 1),
}
_POWERS = {**SIMPLE_POWERS, 3: X * X * X, -0.5: 1 / Expression("sqrt", X)}
_FLOAT32_ROUNDING = 3e-7


def recognize_functions(graph: Rewriter) -> None:
    graph.apply(_simpler, "elementwise")


def _simpler(graph: Rewriter, node: Node) -> Array | None:
    if (formula := with_numbers(graph, node)) is None:
        return None
    # A constant that was rounded to float32 is not the exact one where float64 can tell.
    tolerance = _FLOAT32_ROUNDING if node.dtype.itemsize <= 4 else 1e-15
    expression = _simplified(formula.expression, tolerance)
    if expression is formula.expression:
        return None
    if expression is X and formula.operands[0].dtype == node.dtype:
        return formula.operands[0]
    return Formula(expression, formula.operands).emit(graph, node)


@lru_cache(1024)
def _simplified(expression: Expression, tolerance: float) -> Expression:
    inputs = [*map(Expression.input, range(expression.arity))]
    return expression.evaluate(inputs, partial(Expression, "constant"), partial(_step, tolerance))


def _step(tolerance: float, name: str, *operands: Expression) -> Expression:
    if name == "power" and (exponent := number_of(operands[1])) in _POWERS:
        return _POWERS[exponent](operands[0])
    term = Expression(name, *operands)
    if name not in ("multiply", "divide") or term.size > 128:
        return term
    factors = list(_factors(term))
    scale = math.prod(number for each in factors if (number := number_of(each)) is not None)
    variables = [each for each in factors if number_of(each) is None]
    for gate in variables:
        for x in variables:
            if x is not gate and (found := _gated(x, gate, tolerance)):
                variables.remove(x)
                variables[variables.index(gate)], factor = found
                return _product(variables, scale * factor)
    # Only a product of plain activations: `x * 1e30 * 1e-30` may be meant to overflow.
    is_plain = len(variables) == 1 and (len(factors) == 2 or variables[0].name.startswith("gelu"))
    return variables[0] if is_plain and scale == 1 else term


def _factors(term: Expression) -> Iterator[Expression]:
    if term.name == "multiply":
        for operand in term.operands:
            yield from _factors(operand)
    elif term.name == "divide" and number_of(term.operands[1]) in (1, 2):
        yield from _factors(term.operands[0])
        yield Expression("constant", 1 / float.fromhex(term.operands[1].operands[0]))
    else:
        yield term


def _product(variables: list[Expression], scale: float) -> Expression:
    product = reduce(Expression.__mul__, variables)
    return product if scale == 1 else product * scale


def _gated(x: Expression, gate: Expression, tolerance: float) -> tuple[Expression, float] | None:
    """An activation of x, and the factor that makes it `x * gate`."""
    core = gate
    while core.name in ("add", "multiply"):
        core = max(core.operands, key=lambda operand: operand.size)
    if core.name not in _GATED:
        return None
    name, wanted, offset, factor = _GATED[core.name]
    inside, outside = polynomial(core.operands[0], x), polynomial(gate, core)
    if not inside or len(inside) != len(wanted) or not np.allclose(inside, wanted, tolerance, 0):
        return None
    if not outside or len(outside) != 2 or outside[0] != offset * outside[1]:
        return None
    return Expression(name, x), outside[1] / factor
