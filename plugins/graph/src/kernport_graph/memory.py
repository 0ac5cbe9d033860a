"""Plans one arena for a graph, in which buffers that are never live together share memory."""

from bisect import insort
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import NamedTuple

from kernport.devices import ALIGNMENT
from kernport_graph.graph import Buffer, Graph, buffers


class MemoryPlan(NamedTuple):
    nbytes: int
    offsets: dict[Buffer, int]


def plan_memory(
    graph: Graph, elsewhere: Container[Buffer] = (), room: Mapping[Buffer, int] = {}
) -> MemoryPlan:
    """Give each buffer, at its first use, the lowest gap that holds it until its last.

    `room` has the bytes to set aside for buffers whose size is symbolic.
    """
    steps = [graph.inputs, *((*call.arguments, call.out) for call in graph.calls), graph.outputs]
    uses = [[each for each in buffers(*step) if each not in elsewhere] for step in steps]
    last_use = {buffer: time for time, used in enumerate(uses) for buffer in used}

    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int]] = []
    expiring: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    nbytes = 0
    for time, used in enumerate(uses):
        for buffer in used:
            if buffer not in offsets:
                size = room.get(buffer, buffer.nbytes)
                size += -size % ALIGNMENT
                start = offsets[buffer] = _lowest_gap(live, size)
                insort(live, (start, start + size))
                expiring[last_use[buffer]].append((start, start + size))
                nbytes = max(nbytes, start + size)
        for extent in expiring.pop(time, ()):
            live.remove(extent)
    return MemoryPlan(nbytes, offsets)


def _lowest_gap(taken: list[tuple[int, int]], size: int) -> int:
    candidate = 0
    for start, stop in taken:
        if start - candidate >= size:
            break
        candidate = stop
    return candidate
