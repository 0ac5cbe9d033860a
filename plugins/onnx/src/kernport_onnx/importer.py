"""Turns a model into a jitted Python function of kernport calls."""

from dataclasses import dataclass
from typing import Any

from kernport.dispatch import contained
from kernport_graph import JitFunction, jit, labelled
from kernport_onnx import sizes
from kernport_onnx.files import ModelFile, Source
from kernport_onnx.interpreter import check, evaluate
from kernport_onnx.nodes import Block, read_block
from kernport_onnx.opsets import modernized, opsets_of
from kernport_onnx.signature import NodeArg
from kernport_onnx.values import as_data


@dataclass(frozen=True)
class ImportedModel:
    #: Takes a value for each of `inputs`, in order, and returns a list like `outputs`. Its keyword
    #: `overrides` takes arrays for any of `overridable`, by name.
    function: JitFunction[..., list[Any]]
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    #: The inputs that have an initializer as their default.
    overridable: list[NodeArg]
    file: ModelFile
    block: Block


@contained
def import_model(source: Source) -> ImportedModel:
    """Read and check a model, given by its path, bytes or message. Nothing is traced yet."""
    file = ModelFile(source)
    model = modernized(file.model)
    block = read_block(model.graph, opsets_of(model), file)
    sizes.mark_deciding(block)
    for node in block.walk():
        with labelled(node.label):
            check(node)

    # The version converter would add what it has inferred to the declarations.
    declared = [*map(NodeArg.of, file.model.graph.input)]
    inputs = [each for each in declared if each.name not in block.constants]
    overridable = [each for each in declared if each.name in block.constants]
    outputs = [*map(NodeArg.of, file.model.graph.output)]

    def run_model(*values: Any, overrides: dict[str, Any] | None = None) -> list[Any]:
        feeds = {each.name: value for each, value in zip(inputs, values, strict=True)}
        return [*map(as_data, evaluate(block, feeds | (overrides or {})))]

    function = jit(run_model, varying={"values": [*map(_varying_axes, inputs)]})
    return ImportedModel(function, inputs, outputs, overridable, file, block)


def _varying_axes(value: NodeArg) -> dict[int, str]:
    return {
        axis: size or f"{value.name}_{axis}"
        for axis, size in enumerate(value.shape)
        if not isinstance(size, int)
    }
