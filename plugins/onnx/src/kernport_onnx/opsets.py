"""Leaves old opsets, a model's own functions and composite operators to the onnx package."""

from collections.abc import Sequence
from typing import Any

import kernport as kp
from kernport.dtypes import DType
from kernport_onnx.messages import pb

#: Older models are converted to this. From here on, lowerings and the reference know each version.
OLDEST_DIRECT = 11
#: A later opset is taken only if the installed onnx package knows it.
NEWEST_DIRECT = 29


def opsets_of(model: pb.ModelProto | pb.FunctionProto) -> dict[str, int]:
    return {domain_of(each.domain): each.version for each in model.opset_import}


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def modernized(model: pb.ModelProto) -> pb.ModelProto:
    """The model without functions of its own, in an opset that the importer knows."""
    if model.functions:
        from onnx.inliner import inline_local_functions

        try:
            model = inline_local_functions(model, convert_version=True)
        except Exception as error:
            raise kp.FormatError(f"the model's functions cannot be inlined: {error}") from None
    if (version := opsets_of(model).get("", OLDEST_DIRECT)) > NEWEST_DIRECT:
        from onnx.defs import onnx_opset_version

        if version > (newest := onnx_opset_version()):
            raise kp.Unsupported(f"the model has opset {version}, but onnx knows only {newest}")
    if version >= OLDEST_DIRECT:
        return model
    from onnx.version_converter import convert_version

    try:
        return convert_version(model, OLDEST_DIRECT)
    except Exception as error:
        raise kp.Unsupported(f"opset {version} cannot be converted: {error}") from None


def function_body(
    node: pb.NodeProto, opsets: dict[str, int], tensors: Sequence[tuple[DType, int] | None]
) -> pb.ModelProto | None:
    """The node in simpler operators, if its schema has that for inputs of these dtypes and ranks.

    The graph's inputs and outputs have the node's names.
    """
    from onnx import defs, helper
    from onnx.inliner import inline_local_functions

    domain = domain_of(node.domain)
    schema: Any = defs.get_schema(node.op_type, opsets[domain], domain)

    def newest(versions: list[int]) -> int | None:
        return max((each for each in versions if each <= opsets[domain]), default=None)

    if version := newest(schema.function_opset_versions):
        text = schema.get_function_with_opset_version(version)
    elif version := newest(schema.context_dependent_function_opset_versions):
        types = [_type_of(tensor).SerializeToString() for tensor in tensors]
        build = schema.get_context_dependent_function_with_opset_version
        text = build(version, node.SerializeToString(), types)
    else:
        return None
    if not (body := pb.FunctionProto.FromString(text)).node:
        return None

    call = pb.NodeProto.FromString(node.SerializeToString())
    call.domain, call.op_type = body.domain, body.name = "body", node.op_type
    given = {attribute.name for attribute in node.attribute}
    defaults = (each.default_value for name, each in schema.attributes.items() if name not in given)
    call.attribute.extend(each for each in defaults if each.name)
    inputs, outputs = (
        [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names) if name]
        for names in (node.input, node.output)
    )
    graph = helper.make_graph([call], node.op_type, inputs, outputs)
    imports = [helper.make_opsetid(*each) for each in (opsets | opsets_of(body)).items()]
    model = helper.make_model(graph, functions=[body], opset_imports=imports)
    return inline_local_functions(model)


def _type_of(tensor: tuple[DType, int] | None) -> pb.TypeProto:
    from onnx import helper

    if tensor is None:
        return pb.TypeProto()
    dtype, ndim = tensor
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), [None] * ndim)
