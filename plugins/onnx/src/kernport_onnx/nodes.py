"""ONNX graphs as plain Python objects, checked once and then quick to trace again."""

from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np

import kernport as kp
from kernport_onnx.files import ModelFile
from kernport_onnx.messages import pb, value_of
from kernport_onnx.opsets import domain_of
from kernport_onnx.values import frozen


@dataclass(eq=False)
class Node:
    proto: pb.NodeProto
    opsets: dict[str, int]
    file: ModelFile
    #: The operator's name, after its domain if that is not the default.
    operator: str
    label: str
    #: An optional input or output that is left out has the name "".
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    #: What has been made to run this node, for the next trace.
    prepared: dict[Any, Any] = field(default_factory=dict)
    #: Whether a shape or a branch may hang on its results, which must then be known while tracing.
    decides: bool = True

    @property
    def domain(self) -> str:
        return domain_of(self.proto.domain)

    @property
    def version(self) -> int:
        return self.opsets[self.domain]

    @property
    def is_random(self) -> bool:
        """Whether it may give other results each time, even from constants."""
        return self.operator.startswith(("Random", "Bernoulli", "Multinomial", "Dropout"))

    @property
    def subgraphs(self) -> list["Block"]:
        return [value for value in self.attributes.values() if isinstance(value, Block)]

    @property
    def needs(self) -> list[str]:
        """The values that it reads, also from inside its subgraphs."""
        outer = (name for block in self.subgraphs for name in block.captures)
        return [name for name in (*self.inputs, *outer) if name]


@dataclass(eq=False)
class Block:
    """A model's graph, or a branch or a body within it."""

    proto: pb.GraphProto
    inputs: list[str]
    outputs: list[str]
    constants: dict[str, Any]
    nodes: list[Node]
    #: The values that it reads from the scopes round it.
    captures: list[str]

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for block in node.subgraphs:
                yield from block.walk()


def read_block(
    graph: pb.GraphProto, opsets: dict[str, int], file: ModelFile, outer: Mapping[str, None] = {}
) -> Block:
    constants = {tensor.name: file.array(tensor) for tensor in graph.initializer}
    constants |= {tensor.values.name: file.array(tensor) for tensor in graph.sparse_initializer}
    inputs, outputs = ([value.name for value in each] for each in (graph.input, graph.output))
    own = dict.fromkeys([*inputs, *constants, *(name for x in graph.node for name in x.output)])
    visible = ChainMap(own, outer)  # type: ignore[arg-type]

    nodes = []
    for proto in graph.node:
        node = _read_node(proto, opsets, file, visible)
        if node.operator == "Constant":
            constants[node.outputs[0]] = _constant(node)
        else:
            nodes.append(node)
    # Kernels read a table where it lies. Other weights are aligned on their way to being packed.
    tables = (name for node in nodes if node.operator == "Gather" for name in node.inputs[:1])
    constants |= {name: file.aligned(constants[name]) for name in constants.keys() & tables}
    if missing := [name for name in outputs if name not in visible]:
        raise kp.FormatError(f"nothing makes the output {missing[0]!r}")
    needed = dict.fromkeys([*(name for node in nodes for name in node.needs), *outputs])
    captures = [name for name in needed if name not in own]
    return Block(graph, inputs, outputs, constants, _in_order(nodes), captures)


def _read_node(
    proto: pb.NodeProto, opsets: dict[str, int], file: ModelFile, visible: Mapping[str, None]
) -> Node:
    inputs, outputs = _trimmed(proto.input), _trimmed(proto.output)
    domain = domain_of(proto.domain)
    operator = f"{domain}.{proto.op_type}".removeprefix(".")
    label = f"{operator} {proto.name or next(filter(None, outputs), '')}"
    if not outputs:
        raise kp.FormatError(f"{label}: it has no outputs")
    if domain not in opsets:
        raise kp.FormatError(f"{label}: the model imports no opset for its domain")
    if missing := [name for name in inputs if name and name not in visible]:
        raise kp.FormatError(f"{label}: nothing makes its input {missing[0]!r}")

    def read(attribute: pb.AttributeProto) -> Any:
        try:
            value = value_of(attribute)
        except ValueError as error:
            raise kp.FormatError(f"{label}: {error}") from None
        if isinstance(value, pb.GraphProto):
            return read_block(value, opsets, file, visible)
        if isinstance(value, pb.TensorProto | pb.SparseTensorProto):
            return file.array(value)
        return value

    attributes = {attribute.name: read(attribute) for attribute in proto.attribute}
    return Node(proto, opsets, file, operator, label, inputs, outputs, attributes)


def _trimmed(names: Collection[str]) -> list[str]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _constant(node: Node) -> Any:
    match [*node.attributes.items()]:
        case [("value" | "sparse_value", np.ndarray() as array)]:
            return array
        case [("value_float" | "value_floats" | "value_int" | "value_ints" as kind, numbers)]:
            with suppress(TypeError, ValueError):
                return frozen(np.array(numbers, np.float32 if "float" in kind else np.int64))
        case [("value_string" | "value_strings", text)]:
            return frozen(np.array(text, object))
    raise kp.FormatError(f"{node.label}: it needs exactly one valid value")


def _in_order(nodes: list[Node]) -> list[Node]:
    """The file's order, unless a node there comes before one that it needs."""
    makers = {name: at for at, node in enumerate(nodes) for name in node.outputs}
    earlier = {
        at: [makers[name] for name in node.needs if name in makers] for at, node in enumerate(nodes)
    }
    if all(maker < at for at, needed in earlier.items() for maker in needed):
        return nodes
    try:
        return [nodes[at] for at in TopologicalSorter(earlier).static_order()]
    except CycleError as error:
        label = nodes[error.args[1][0]].label
        raise kp.FormatError(f"{label}: it depends on its own output") from None
