"""Nodes that run as Python on their inputs' values, and so cannot be traced."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernport.dispatch import intercepted, intercepting
from kernport_graph import host_call
from kernport_onnx.nodes import Node
from kernport_onnx.values import frozen


def call(node: Node, function: Callable[..., list[Any]], needs: list[Any], name: str) -> list[Any]:
    """`function(*needs)` in each run. Of constants it makes constants, which all traces share."""
    is_constant = all(isinstance(x, np.ndarray) for x in needs)
    if not intercepted() or not is_constant or node.is_random or node.subgraphs:
        return host_call(function, *needs, name=name)  # type: ignore[no-any-return]
    constants, results = node.prepared.get(call, (None, []))
    if constants is None or [*map(id, constants)] != [*map(id, needs)]:
        with intercepting(None):
            results = [*map(frozen, function(*needs))]
        node.prepared[call] = needs, results
    return list(results)
