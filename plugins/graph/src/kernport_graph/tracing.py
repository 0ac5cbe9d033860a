"""Runs a function on tensors to learn its graph. Shape errors surface here, before any kernel."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import kernport as kp
from kernport.dispatch import intercepting
from kernport_graph import trees
from kernport_graph.graph import Graph, Tensor, buffers


def trace(
    function: Callable[..., Any], structure: Hashable, arrays: Sequence[kp.Array]
) -> tuple[Graph, Hashable]:
    """The graph for arguments like these, and the structure of the function's result."""
    graph = Graph([Tensor.new(array.shape, array.dtype) for array in arrays], [], [])
    own = set(buffers(*graph.inputs))

    def check_own(*values: Any) -> None:
        if not own.issuperset(buffers(*values)):
            raise kp.InvalidArgument("a tensor from another trace has no values in this one")

    def note(call: kp.Call) -> kp.Array:
        if call.out is None:
            call = call._replace(out=Tensor.new(call.shape, call.dtype))
            own.update(buffers(call.out))
        check_own(*call.arguments, call.out)
        graph.calls.append(call)
        return call.out

    arguments, options = trees.rebuild(structure, iter(graph.inputs))
    with intercepting(note):
        result = trees.flatten(function(*arguments, **options), graph.outputs)
    check_own(*graph.outputs)
    return graph, result
