"""Traces kernport calls into graphs that replay as one native call."""

from kernport_graph.function import JitFunction, jit

__all__ = ["JitFunction", "jit"]
