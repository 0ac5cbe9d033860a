"""A local array that is overwritten whole, as by `+=`, becomes a new array each time.

Every version is then steady, and open to the other passes.
"""

from dataclasses import replace
from typing import Any

from kernport_graph.graph import Buffer, Graph, Tensor, buffers
from kernport_graph.passes.views import is_whole


def rename_overwritten(graph: Graph) -> Graph:
    given = set(buffers(*graph.inputs))
    latest: dict[Buffer, Buffer] = {}

    def current(x: Any) -> Any:
        if isinstance(x, Tensor) and (buffer := latest.get(x.storage, x.storage)) is not x.storage:
            return replace(x, storage=buffer)
        return x

    calls = []
    for call in graph.calls:
        arguments = tuple(map(current, call.arguments))
        for buffer in buffers(call.out):
            if buffer not in latest:
                latest[buffer] = buffer
            elif buffer not in given and call.operation != "scatter_rows" and is_whole(call.out):
                latest[buffer] = replace(buffer)
        calls.append(call._replace(arguments=arguments, out=current(call.out)))
    return replace(graph, calls=calls, outputs=[*map(current, graph.outputs)])
