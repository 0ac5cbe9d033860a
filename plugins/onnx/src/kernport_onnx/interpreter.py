"""Goes through a graph's nodes, making kernport calls. Under `jit`, that traces the model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

import kernport as kp
from kernport.dispatch import intercepted, intercepting
from kernport.dtypes import is_real
from kernport_onnx import sizes
from kernport_onnx.lowering import LOWERINGS, Declined, Lowering
from kernport_onnx.nodes import Block, Node
from kernport_onnx.sizes import Sizes


def evaluate(block: Block, known: Mapping[str, Any]) -> list[Any]:
    """The block's outputs, given its inputs and the values that it captures."""
    values = {"": None, **block.constants, **known}
    for node in block.nodes:
        with _blamed_on(node):
            results = _apply(node, [values[name] for name in node.inputs])
        values.update((name, x) for name, x in zip(node.outputs, results, strict=False) if name)
    return [values[name] for name in block.outputs]


def as_data(value: Any) -> Any:
    return value.as_data() if isinstance(value, Sizes) else value


@contextmanager
def _blamed_on(node: Node) -> Iterator[None]:
    try:
        yield
    except kp.KernportError as error:
        raise type(error)(f"{node.label}: {error}") from None


def _apply(node: Node, inputs: list[Any]) -> Sequence[Any]:
    if (result := sizes.compute(node, inputs)) is not None:
        return [result]
    if intercepted() and all(x is None or isinstance(x, np.ndarray) for x in inputs):
        with intercepting(None), kp.using("fallback"):  # Which compiles nothing.
            return [_frozen(result) for result in _apply(node, inputs)]
    if lowering := LOWERINGS.get(node.operator):
        try:
            return _lower(lowering, node, inputs)
        except Declined:
            pass
    raise kp.Unsupported("it has no lowering")


def _lower(lowering: Lowering, node: Node, inputs: list[Any]) -> Sequence[Any]:
    if not node.attributes.keys() <= lowering.parameters:
        raise Declined
    arguments = [
        _static(x) if at in lowering.static else _operand(x, lowering)
        for at, x in enumerate(inputs)
    ]
    context = {"node": node, "dtypes": [getattr(x, "dtype", None) for x in inputs]}
    asked = {name: context[name] for name in lowering.parameters & context.keys()}
    results = lowering.function(*arguments, **node.attributes, **asked)
    results = results if isinstance(results, tuple) else (results,)
    if lowering.generic and isinstance(inputs[0], Sizes):
        return [sizes.from_elements(result, inputs[0].dtype) for result in results]
    return [np.asarray(x) if isinstance(x, np.generic) else x for x in results]


def _static(value: Any) -> Any:
    if isinstance(value, np.ndarray | Sizes):
        return value.tolist()
    if value is not None:
        raise Declined
    return None


def _operand(value: Any, lowering: Lowering) -> Any:
    if lowering.generic:
        return value.elements if isinstance(value, Sizes) else value
    if value is not None and not is_real(value.dtype):
        raise Declined
    return as_data(value)


def _frozen(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
    return value
