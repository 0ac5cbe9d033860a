"""Models of one node."""

import numpy as np
from onnx import AttributeProto, helper, numpy_helper

from tests.plugins.onnx.generated.schemas import OPSETS, code_of


def model_of(runs, draw):
    """One model for all the runs of a node, and the feeds of each.

    What the runs share may become an initializer or a fixed size.
    """
    declared, constants = {}, {}
    constant, symbolic = draw.choice([0, 0.5, 0.9]), draw.choice([0, 0, 0.5, 1])
    for at, values in enumerate(zip(*(node.inputs for node in runs), strict=True)):
        first = values[0]
        if not isinstance(first, np.ndarray):
            declared |= {} if first is None else {f"x{at}": type_of(first)}
        elif all(_same(first, x) for x in values) and draw.chance(constant if at else constant / 3):
            constants[f"x{at}"] = first
        else:
            shape = [
                sizes[0]
                if len(set(sizes)) == 1 and not draw.chance(symbolic)
                else draw.choice([None, "_".join(["n", *map(str, sizes)])])
                for sizes in zip(*(x.shape for x in values), strict=True)
            ]
            declared[f"x{at}"] = helper.make_tensor_type_proto(code_of(first.dtype), shape)
    feeds = [{name: inputs_of(node)[name] for name in declared} for node in runs]
    return build(runs[0], declared, constants), feeds


def build(node, declared, constants):
    inputs = ["" if x is None else f"x{at}" for at, x in enumerate(node.inputs)]
    outputs = [f"y{at}" if wanted else "" for at, wanted in enumerate(node.outputs)]
    proto = helper.make_node(node.schema.name, inputs, outputs, domain=node.schema.domain)
    proto.attribute.extend(attributes_of(node))
    graph = helper.make_graph(
        [proto],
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
    return {f"x{at}": x for at, x in enumerate(node.inputs) if x is not None}


def type_of(value):
    """That of an array, of a list that is not empty, or of a dict of numbers."""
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
        kinds = [(x.dtype, x.ndim) if isinstance(x, np.ndarray) else type(x) for x in node.inputs]
        return kinds, attributes_of(node), node.outputs

    return outline(first) == outline(second)


def _same(x, y):
    return x.shape == y.shape and (x.tolist() == y.tolist() or x.tobytes() == y.tobytes())
