"""Runs the operators that have no lowering, by the onnx package's reference implementation."""

from typing import Any

import numpy as np

import kernport as kp
from kernport.errors import unknown
from kernport_graph import TensorList
from kernport_onnx import untraced
from kernport_onnx.nodes import Node

#: The name of their calls in graphs and profiles, before the operator's.
NAME = "onnx.reference"


def check(node: Node) -> None:
    """Refuse a node that neither a function body nor the reference can run."""
    from onnx import defs

    key = str(node.proto.op_type), min(max(node.version, 0), 1 << 30), str(node.domain)
    if not defs.has(*key):
        raise kp.Unsupported(f"unknown operator (opset {node.version})")
    schema: Any = defs.get_schema(*key)
    for name in node.attributes.keys() - schema.attributes.keys():
        raise kp.Unsupported(unknown("attribute", name, schema.attributes))
    if node.subgraphs or not (schema.has_function or schema.has_context_dependent_function):
        _reference_for(node)


def apply(node: Node, needs: list[Any]) -> list[Any]:
    """The node's outputs, given the values that it needs."""
    results = iter(untraced.call(node, _reference_for(node), needs, f"{NAME} {node.operator}"))
    return [next(results) if name else None for name in node.outputs]


def _reference_for(node: Node) -> "_Reference":
    if NAME not in node.prepared:
        node.prepared[NAME] = _Reference(node)
    return node.prepared[NAME]  # type: ignore[no-any-return]


class _Reference:
    """A function of the node's `needs`, which returns its named outputs."""

    def __init__(self, node: Node) -> None:
        from onnx import helper
        from onnx.reference import ReferenceEvaluator

        self._needs = node.needs
        opsets = [helper.make_opsetid(*each) for each in node.opsets.items()]
        inputs, outputs = [*dict.fromkeys(node.needs)], [*filter(None, node.outputs)]
        function = helper.make_function("", node.label, inputs, outputs, [node.proto], opsets)
        function.node[0].domain = node.domain
        try:
            self._evaluator = ReferenceEvaluator(function)
        except Exception as error:
            raise kp.Unsupported(f"{NAME} cannot run it: {_cause(error)}") from error

    def __call__(self, *values: Any) -> list[Any]:
        feeds = dict(zip(self._needs, map(_own, values), strict=True))
        try:
            with np.errstate(all="ignore"):
                results = self._evaluator.run(None, feeds, attributes={})
        except Exception as error:
            raise kp.InvalidArgument(f"{NAME} failed: {_cause(error)}") from error
        return [*map(_as_value, results)]


def _own(value: Any) -> Any:
    return value.items() if isinstance(value, TensorList) else value


def _as_value(result: Any) -> Any:
    if isinstance(result, list):
        return [*map(_as_value, result)]
    array = np.asarray(result)
    return array.astype(object) if array.dtype.kind == "U" else array


def _cause(error: BaseException) -> str:
    """The reference wraps the errors that say what is wrong in others that do not."""
    while error.__cause__:
        error = error.__cause__
    return str(error).partition("\n")[0][:300] or type(error).__name__
