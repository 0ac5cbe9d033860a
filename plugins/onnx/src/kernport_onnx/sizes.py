"""The arithmetic that models do on shapes, worked out while tracing and so absent from graphs."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

import kernport as kp
from kernport_onnx.lowering import LOWERINGS
from kernport_onnx.messages import dtype_of
from kernport_onnx.nodes import Block, Node
from kernport_onnx.values import Sizes, from_elements, is_numeric

INT64, BOOL = np.dtype(np.int64), np.dtype(bool)

#: Larger constants are data, and Python's integers would be slow for them.
_MOST_SIZES = 64


def compute(node: Node, inputs: list[Any]) -> Sizes | kp.Array | None:
    """The node's result, if it is arithmetic on sizes."""
    if node.operator in _MEASURES:
        return from_elements(_MEASURES[node.operator](inputs[0].shape, **node.attributes), INT64)
    if node.operator not in _ARITHMETIC or not all(map(_is_sizes, inputs)):
        return None
    function, dtype_from = _ARITHMETIC[node.operator]
    if node.operator == "Cast":
        dtype = dtype_of(node.attributes["to"])
    else:
        dtype = BOOL if dtype_from is None else inputs[dtype_from].dtype
    if dtype.kind not in "ib" and not (isinstance(inputs[0], Sizes) and is_numeric(dtype)):
        return None
    operands = (x.elements if isinstance(x, Sizes) else x.astype(object) for x in inputs)
    try:
        elements = function(*operands, **node.attributes)
        if dtype.kind == "f" and node.decides:  # Arithmetic on floats needs their values.
            elements = _each(int, 1)(elements)
        return from_elements(elements, dtype)
    except OverflowError:
        return None


def mark_deciding(block: Block) -> None:
    """A size that becomes a float and decides nothing is data, and needs no trace of its own."""
    known = {"", *block.constants}
    for node in block.nodes:
        if node.operator in _MEASURES or known.issuperset(node.needs):
            known.update(node.outputs)
    casts = {node.outputs[0]: node for node in block.nodes if node.operator == "Cast"}
    wanted: set[str] = set()
    for node in reversed(block.nodes):
        node.decides = not wanted.isdisjoint(known.intersection(node.outputs))
        if node.subgraphs or (node.decides and node.operator not in _MEASURES):
            wanted.update(node.needs)
        elif node.operator == "Range":  # It takes symbolic floats.
            wanted.update(*(casts[x].inputs if x in casts else [x] for x in node.inputs))
        elif lowering := LOWERINGS.get(node.operator):
            wanted.update(x for at, x in enumerate(node.inputs) if at in lowering.static)


def _is_sizes(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "ib" and value.size <= _MOST_SIZES
    return isinstance(value, Sizes) and value.dtype.kind == "i"


def _quotient(x: int, y: int) -> int:
    """Rounded toward zero."""
    return x // y if (x < 0) == (y < 0) else -(-x // y)


def _each(function: Callable[..., Any], arity: int = 2) -> Callable[..., Any]:
    return np.frompyfunc(function, arity, 1)  # type: ignore[no-any-return]


def _modulo(x: Any, y: Any, fmod: int = 0) -> Any:
    return _each(lambda a, b: a - _quotient(a, b) * b if fmod else a % b)(x, y)


def _product(
    x: Any, *inputs: Any, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    axes = tuple(inputs[0] if inputs else axes or ())
    return np.prod(x, axes if axes or noop_with_empty_axes else None, keepdims=bool(keepdims))


_MEASURES: dict[str, Callable[..., Any]] = {
    "Shape": lambda shape, start=0, end=None: shape[start:end],
    "Size": math.prod,
}

#: Each operator's function, and the input whose dtype its result has. None stands for bool.
_ARITHMETIC: dict[str, tuple[Callable[..., Any], int | None]] = {
    "Abs": (_each(lambda x: -x if x < 0 else x, 1), 0),
    "Add": (operator.add, 0),
    "Cast": (lambda x, **_: x, 0),
    "CastLike": (lambda x, like, **_: x, 1),
    "Concat": (lambda *parts, axis: np.concatenate(parts, axis), 0),
    "Div": (_each(_quotient), 0),
    "Equal": (operator.eq, None),
    "Gather": (lambda x, indices, axis=0: x.take(indices.astype(int), axis), 0),
    "Greater": (operator.gt, None),
    "GreaterOrEqual": (operator.ge, None),
    "Less": (operator.lt, None),
    "LessOrEqual": (operator.le, None),
    "Max": (lambda *inputs: reduce(_each(max), inputs), 0),
    "Min": (lambda *inputs: reduce(_each(min), inputs), 0),
    "Mod": (_modulo, 0),
    "Mul": (operator.mul, 0),
    "Neg": (operator.neg, 0),
    "ReduceProd": (_product, 0),
    "Sub": (operator.sub, 0),
    "Where": (lambda condition, x, y: np.where(condition.astype(bool), x, y), 1),
}

OPERATORS = _MEASURES.keys() | _ARITHMETIC.keys()
