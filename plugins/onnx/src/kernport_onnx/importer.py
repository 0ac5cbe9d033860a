"""Turns a model into a jitted Python function of kernport calls."""

from dataclasses import dataclass
from typing import Any

from kernport_graph import JitFunction, jit
from kernport_onnx.files import ModelFile, Source
from kernport_onnx.interpreter import as_data, evaluate
from kernport_onnx.nodes import Block, read_block
from kernport_onnx.signature import NodeArg


@dataclass(frozen=True)
class ImportedModel:
    #: Takes an array for each of `inputs`, in order, and returns a list like `outputs`.
    function: JitFunction[..., list[Any]]
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    file: ModelFile
    block: Block


def import_model(source: Source) -> ImportedModel:
    """Read and check a model, given by its path, bytes or message. Nothing is traced yet."""
    file = ModelFile(source)
    model = file.model
    opsets = {
        each.domain.replace("ai.onnx", "")
        if each.domain == "ai.onnx"
        else each.domain: each.version
        for each in model.opset_import
    }
    block = read_block(model.graph, opsets, file)
    inputs = [NodeArg.of(each) for each in model.graph.input if each.name not in block.constants]
    outputs = [NodeArg.of(each) for each in model.graph.output]

    def run_model(*arrays: Any) -> list[Any]:
        feeds = {each.name: array for each, array in zip(inputs, arrays, strict=True)}
        return [as_data(result) for result in evaluate(block, feeds)]

    return ImportedModel(jit(run_model), inputs, outputs, file, block)
