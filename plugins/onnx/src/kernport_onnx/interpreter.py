"""Goes through a graph's nodes, making kernport calls. Under `jit`, that traces the model.

A node is the first of these that takes it: arithmetic on sizes, its lowering, its schema's function
body, and the reference implementation.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

import kernport as kp
from kernport.dispatch import intercepted, intercepting
from kernport.routing import on_fallback
from kernport_graph import Tensor, labelled
from kernport_onnx import reference, sizes, untraced
from kernport_onnx.lowering import LOWERINGS, Declined, Lowering
from kernport_onnx.lowering.registry import NeedsValues, decline_if, need_values
from kernport_onnx.nodes import Block, Node, read_block
from kernport_onnx.opsets import function_body, opsets_of
from kernport_onnx.values import Sizes, as_data, from_elements, frozen, is_numeric

#: Constants up to this size may decide shapes, and are folded at once. The graph folds the rest.
_MOST_FOLDED = 1 << 10


def check(node: Node) -> None:
    """Refuse, before any run, a node that nothing here can run."""
    lowering = LOWERINGS.get(node.operator)
    if lowering and node.attributes.keys() <= lowering.parameters:
        lowering.check(node)
    elif node.operator not in sizes.OPERATORS:
        reference.check(node)


def evaluate(block: Block, known: Mapping[str, Any]) -> list[Any]:
    """The block's outputs, given its inputs and the values that it captures."""
    values = {"": None, **block.constants, **known}
    for node in block.nodes:
        with labelled(node.label):
            results = _evaluate_node(node, values)
        values.update((name, x) for name, x in zip(node.outputs, results, strict=True) if name)
    return [values[name] for name in block.outputs]


def _evaluate_node(node: Node, values: Mapping[str, Any]) -> Sequence[Any]:
    try:
        results = _apply(node, values)
    except kp.KernportError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise kp.InvalidArgument(f"its inputs or attributes are invalid: {error}") from error
    if len(results) < len(node.outputs):
        raise kp.FormatError(f"it lists {len(node.outputs)} outputs, but makes {len(results)}")
    return results[: len(node.outputs)]


def _apply(node: Node, values: Mapping[str, Any]) -> Sequence[Any]:
    inputs = [values[name] for name in node.inputs]
    if (result := sizes.compute(node, inputs)) is not None:
        return [result]
    if intercepted() and _is_foldable(node, inputs):
        with intercepting(None), on_fallback():
            return [*map(frozen, _apply(node, values))]
    if lowering := LOWERINGS.get(node.operator):
        try:
            return _lower(lowering, node, inputs, values)
        except NeedsValues:
            return _on_values(node, values)
        except Declined:
            pass
    if body := _body_of(node, inputs):
        results = iter(evaluate(body, {name: values[name] for name in node.needs}))
        return [next(results) if name else None for name in node.outputs]
    return reference.apply(node, [as_data(values[name]) for name in node.needs])


def _is_foldable(node: Node, inputs: list[Any]) -> bool:
    if node.operator not in LOWERINGS or node.operator == "ConstantOfShape":
        return False
    if node.subgraphs or node.is_random:
        return False
    return all(x is None or (isinstance(x, np.ndarray) and x.size <= _MOST_FOLDED) for x in inputs)


def _lower(
    lowering: Lowering, node: Node, inputs: list[Any], values: Mapping[str, Any]
) -> Sequence[Any]:
    if not node.attributes.keys() <= lowering.parameters:
        raise Declined
    arguments = [
        x if at in lowering.static else _operand(x, lowering) for at, x in enumerate(inputs)
    ]
    if any(isinstance(x, Tensor) for at, x in enumerate(inputs) if at in lowering.static):
        raise NeedsValues
    arguments = [_static(x) if at in lowering.static else x for at, x in enumerate(arguments)]
    options = {
        name: _as_function(value, values) if isinstance(value, Block) else value
        for name, value in node.attributes.items()
    }
    context = {"node": node, "dtypes": [getattr(x, "dtype", None) for x in inputs]}
    options |= {name: context[name] for name in lowering.parameters & context.keys()}
    results = lowering.function(*arguments, **options)
    results = results if isinstance(results, tuple) else (results,)
    if lowering.takes == "views" and isinstance(inputs[0], Sizes):
        return [from_elements(result, inputs[0].dtype) for result in results]
    return [np.asarray(x) if isinstance(x, np.generic) else x for x in results]


def _on_values(node: Node, values: Mapping[str, Any]) -> Sequence[Any]:
    """The node's results, from lowering it anew in each run, outside the trace."""

    def evaluate_now(*needs: Any) -> list[Any]:
        known = {"": None} | dict(zip(node.needs, needs, strict=True))
        return [*map(as_data, _evaluate_node(node, known))]

    needs = [as_data(values[name]) for name in node.needs]
    return untraced.call(node, evaluate_now, needs, node.operator)


def _static(value: Any) -> Any:
    return None if value is None else value.tolist()


def _operand(value: Any, lowering: Lowering) -> Any:
    if value is None or lowering.takes == "anything":
        return value
    if isinstance(value, Sizes):
        return value.elements if lowering.takes == "views" else as_data(value)
    if not is_numeric(value.dtype):
        decline_if(lowering.takes == "numbers")
        need_values()
    return value


def _as_function(block: Block, values: Mapping[str, Any]) -> Callable[..., list[Any]]:
    return partial(_call, block, {name: values[name] for name in block.captures})


def _call(block: Block, captured: dict[str, Any], *arguments: Any) -> list[Any]:
    return evaluate(block, captured | dict(zip(block.inputs, arguments, strict=True)))


def _body_of(node: Node, inputs: list[Any]) -> Block | None:
    """Operators on other things than numbers would only come to the reference in pieces."""
    if node.operator == "Range":  # Its body is a loop, with a turn for each element.
        return None
    given = [x for x in inputs if x is not None]
    if not all(hasattr(x, "dtype") and is_numeric(x.dtype) for x in given) or node.subgraphs:
        return None
    kinds = tuple(None if x is None else (x.dtype, len(x.shape)) for x in inputs)
    if kinds not in node.prepared:
        model = function_body(node.proto, node.opsets, kinds)
        node.prepared[kinds] = model and read_block(model.graph, opsets_of(model), node.file)
    body: Block | None = node.prepared[kinds]
    return body
