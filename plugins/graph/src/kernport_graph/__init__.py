"""Traces kernport calls into graphs that replay as one native call."""

from kernport_graph.control import cond, while_loop
from kernport_graph.derived import arange, as_tensor, broadcast_to, from_sizes
from kernport_graph.executable import Executable
from kernport_graph.function import JitFunction, jit
from kernport_graph.graph import Graph, Tensor
from kernport_graph.host import host_call
from kernport_graph.labels import labelled
from kernport_graph.lists import TensorList
from kernport_graph.sizes import Size

__all__ = [
    "Executable",
    "Graph",
    "JitFunction",
    "Size",
    "Tensor",
    "TensorList",
    "arange",
    "as_tensor",
    "broadcast_to",
    "cond",
    "from_sizes",
    "host_call",
    "jit",
    "labelled",
    "while_loop",
]
