"""Models of one node."""

from typing import NamedTuple

import numpy as np
from onnx import AttributeProto, TypeProto, helper, numpy_helper, parser

from tests.plugins.onnx.generated.schemas import OPSETS, code_of


class Typed(NamedTuple):
    """An input whose value does not show its type: an optional, or a list that may be empty."""

    value: object
    type: TypeProto


def model_of(runs, draw):
    """One model for all the runs of a node, and the feeds of each.

    What the runs share may become an initializer or a fixed size, and a few integers may be worked
    out from a shape.
    """
    declared, constants, before, feeds = {}, {}, [], [{} for _ in runs]
    constant, symbolic = draw.choice([0, 0.5, 0.9]), draw.choice([0, 0, 0.5, 1])
    for name, first in inputs_of(runs[0]).items():
        values = [inputs_of(node)[name] for node in runs]
        if not isinstance(first, np.ndarray):
            declared[name] = type_of(first)
        elif all(_same(first, x) for x in values) and draw.chance(
            constant / 3 if name == "x0" else constant
        ):
            constants[name] = first
            continue
        else:
            if _can_be_sizes(values) and draw.chance():
                least = np.min(values, 0).ravel().astype(np.int64) - draw.integer(0, 2)
                constants |= {f"{name}_least": least, f"{name}_shape": np.int64(first.shape)}
                before += _from_shape(name, first.dtype)
                name, values = f"{name}_sized", [np.zeros(x.ravel() - least, bool) for x in values]
            shape = [
                sizes[0]
                if len(set(sizes)) == 1 and not draw.chance(symbolic)
                else draw.choice([None, "_".join(["n", *map(str, sizes)])])
                for sizes in zip(*(x.shape for x in values), strict=True)
            ]
            declared[name] = helper.make_tensor_type_proto(code_of(values[0].dtype), shape)
        for fed, value in zip(feeds, values, strict=True):
            fed[name] = feed_of(value)
    return build(runs[0], declared, constants, before), feeds


def _can_be_sizes(values):
    return (
        all(x.dtype in (np.int32, np.int64) and x.shape == values[0].shape for x in values)
        and 0 < values[0].size <= 8
        and np.prod(np.ptp(np.float64(values), axis=0) + 2) < 1e6
        and np.abs(np.float64(values)).max() < 2**62
    )


def _from_shape(name, dtype):
    text = """g () => () {
        X_sizes = Shape(X_sized)
        X_flat = Add(X_sizes, X_least)
        X_wide = Reshape(X_flat, X_shape)
        X = Cast<to = TYPE>(X_wide)
    }"""
    return parser.parse_graph(text.replace("X", name).replace("TYPE", str(code_of(dtype)))).node


def build(node, declared, constants, before=()):
    inputs = ["" if x is None else f"x{at}" for at, x in enumerate(node.inputs)]
    outputs = [f"y{at}" if wanted else "" for at, wanted in enumerate(node.outputs)]
    proto = helper.make_node(node.schema.name, inputs, outputs, domain=node.schema.domain)
    proto.attribute.extend(attributes_of(node))
    graph = helper.make_graph(
        [*before, proto],
        "generated",
        [helper.make_value_info(*each) for each in declared.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs if name],
        [numpy_helper.from_array(x, name) for name, x in constants.items()],
    )
    opsets = {"": OPSETS[""][-1], node.schema.domain: node.opset}
    imports = [helper.make_opsetid(*each) for each in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=13)


def attributes_of(node):
    def attribute(name, value):
        kind = int(node.schema.attributes[name].type)
        if kind == AttributeProto.TENSOR:
            value = numpy_helper.from_array(value)
        elif isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if kind == AttributeProto.FLOAT:
            value = float(value)
        return helper.make_attribute(name, value, attr_type=kind)

    return [attribute(*each) for each in node.attributes.items()]


def inputs_of(node):
    return {f"x{at}": x for at, x in enumerate(node.inputs) if x is not None} | node.captures


def feed_of(value):
    return value.value if isinstance(value, Typed) else value


def type_of(value):
    """That of an array, of a list that is not empty, or of a dict of numbers."""
    if isinstance(value, Typed):
        return value.type
    if isinstance(value, list):
        item = helper.make_tensor_type_proto(code_of(value[0].dtype), None)
        return helper.make_sequence_type_proto(item)
    if isinstance(value, dict):
        kinds = {int: np.int64, float: np.float32, str: object}
        key, item = (code_of(kinds.get(type(x), type(x))) for x in next(iter(value.items())))
        return helper.make_map_type_proto(key, helper.make_tensor_type_proto(item, []))
    return helper.make_tensor_type_proto(code_of(value.dtype), value.shape)


def fit_one_model(first, second):
    def outline(node):
        kinds = {
            name: (x.dtype, x.ndim) if isinstance(x, np.ndarray) else type(x)
            for name, x in inputs_of(node).items()
        }
        return kinds, attributes_of(node), node.outputs

    return outline(first) == outline(second)


def _same(x, y):
    return x.shape == y.shape and (x.tolist() == y.tolist() or x.tobytes() == y.tobytes())
