"""What the standard defines, and what of that onnxruntime has kernels for."""

from collections import defaultdict
from functools import cache

import numpy as np
from onnx import TensorProto, defs, helper
from onnxruntime.capi._pybind_state import get_all_opkernel_def

#: The opsets that onnxruntime takes, in each domain.
OPSETS = {"": range(7, 29), "ai.onnx.ml": range(1, 6)}

#: The versions of operators that kernport refuses when it loads a model, and why.
REFUSED = {("Scan", 8): "the onnx package's version converter drops its batch axis"}


def name_of(domain, operator):
    return f"{domain}.{operator}".removeprefix(".")


@cache
def schemas():
    """Each operator's schema, in each opset that has it."""
    found = defaultdict(dict)
    for schema in sorted(defs.get_all_schemas_with_history(), key=lambda x: x.since_version):
        versions = found[name_of(schema.domain, schema.name)]
        for opset in OPSETS.get(schema.domain, ()):
            if opset >= schema.since_version:
                versions[opset] = schema
    return {
        name: {opset: schema for opset, schema in versions.items() if not schema.deprecated}
        for name, versions in found.items()
        if versions
    }


@cache
def kernels():
    found = defaultdict(list)
    for kernel in get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider":
            found[name_of(kernel.domain, kernel.op_name)].append(kernel)
    return dict(found)


def kernels_of(schema):
    return [
        kernel
        for kernel in kernels().get(name_of(schema.domain, schema.name), ())
        if kernel.version_range[0] <= schema.since_version <= kernel.version_range[1]
    ]


@cache
def runnable(operator):
    """The opsets of each of the operator's versions that has a kernel or a function body."""
    opsets = defaultdict(list)
    for opset, schema in schemas()[operator].items():
        has_body = schema.has_function or schema.has_context_dependent_function
        if kernels_of(schema) or has_body or operator == "Constant":
            opsets[schema.since_version].append(opset)
    return [each for version, each in opsets.items() if (operator, version) not in REFUSED]


@cache
def dtypes(operator, opset, constraint):
    """Those that a type constraint allows, less those that all of onnxruntime's kernels refuse."""
    schema = schemas()[operator][opset]
    (allowed,) = (
        each.allowed_type_strs
        for each in schema.type_constraints
        if each.type_param_str == constraint
    )
    allowed = set(map(_element, allowed))
    taken = {
        _element(x) for k in kernels_of(schema) for x in k.type_constraints.get(constraint, ())
    }
    if "float" in taken:  # onnxruntime puts casts round such a kernel.
        taken.add("float16")
    names = (allowed & taken or allowed) - {"complex64", "complex128"}
    return [dtype_named(name) for name in sorted(names)]


def dtype_named(name):
    return np.dtype(helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(name.upper())))


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _element(type_name):
    """Such as "float" of "seq(tensor(float))"."""
    return type_name.rstrip(")").rpartition("(")[2].rpartition(",")[2].strip()
