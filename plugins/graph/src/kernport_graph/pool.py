"""Runs a graph of operations for any number of threads, each with an executable of its own."""

from collections.abc import Sequence

import kernport as kp
from kernport_graph.executable import Executable
from kernport_graph.graph import Graph
from kernport_graph.sizes import Values


class Pool:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._idle: list[Executable] = []

    def run(self, arrays: Sequence[kp.Array], sizes: Values) -> list[kp.Array]:
        executable = self._take(arrays) or Executable(self.graph, arrays, sizes)
        outputs = executable.run(arrays, sizes)
        self._idle.append(executable)  # Not after an error, which may have left it half planned.
        return outputs

    def _take(self, arrays: Sequence[kp.Array]) -> Executable | None:
        """Two callers may take turns, each with a KV cache, and neither is recorded again."""
        idle = self._idle[:]
        serving = [executable for executable in idle if executable.serves(arrays)]
        for executable in serving + idle if len(idle) > 1 else serving:
            try:
                self._idle.remove(executable)  # Atomic. A fork could leave a lock held.
            except ValueError:
                continue
            if not executable.serves(arrays):
                executable.follow(arrays)
            return executable
        return None
