"""The files of the C program for a planned graph."""

from collections.abc import Sequence
from typing import Any

from kernport.export import Exporter, export
from kernport_graph.executable import Executable
from kernport_onnx.codegen import c_text

WEIGHTS, KERNELS = "weights.bin", "kernels.o"
FILES = *c_text.SOURCES, WEIGHTS, KERNELS


def program_files(
    executable: Executable,
    inputs: Sequence[str],
    outputs: Sequence[str],
    exporter: Exporter,
    name: str = "model",
) -> dict[str, Any]:
    """The contents of each of `FILES`, given the names of the graph's inputs and outputs."""
    graph = executable.calls, executable.arena, executable.inputs, executable.outputs
    exported = export(exporter, f"{name}_", *graph)
    sources = c_text.sources(
        name,
        exporter,
        exported,
        [*zip(inputs, executable.inputs, strict=True)],
        [*zip(outputs, executable.outputs, strict=True)],
    )
    return {**sources, WEIGHTS: exported.weights, KERNELS: exported.code}
