"""ONNX's protobuf messages, without importing the rest of the onnx package.

That takes longer than loading most models, since it registers every narrow dtype with NumPy. So
all of this package imports `onnx` only inside the functions that serve unusual models.
"""

from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from kernport.dtypes import DType

if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as pb
else:  # protobuf keeps one class for each message, so these are the very ones that `onnx` has.
    _spec = PathFinder.find_spec("onnx.onnx_ml_pb2", find_spec("onnx").submodule_search_locations)
    _spec.loader.exec_module(pb := module_from_spec(_spec))

__all__ = ["array_of", "dtype_of", "pb", "value_of"]

#: The element types that NumPy has by itself.
_NUMPY_NAMES = {
    "BOOL": "bool",
    "FLOAT16": "float16",
    "FLOAT": "float32",
    "DOUBLE": "float64",
    **{
        f"{kind}{bits}": f"{kind.lower()}{bits}"
        for kind in ("INT", "UINT")
        for bits in (8, 16, 32, 64)
    },
}

_NUMBER_FIELDS = "float_data", "double_data", "int32_data", "int64_data", "uint64_data"

#: The other kinds of attribute lie in the field of their own name.
_SHORT_FIELDS = {
    "float": "f",
    "int": "i",
    "string": "s",
    "tensor": "t",
    "graph": "g",
    "type_proto": "tp",
}


@cache
def dtype_of(element_type: int) -> DType:
    if name := _NUMPY_NAMES.get(pb.TensorProto.DataType.Name(element_type)):
        return np.dtype(name)
    from onnx.helper import tensor_dtype_to_np_dtype

    return tensor_dtype_to_np_dtype(element_type)


def array_of(tensor: pb.TensorProto) -> NDArray[Any]:
    """A tensor whose data is in the message."""
    if pb.TensorProto.DataType.Name(tensor.data_type) in _NUMPY_NAMES:
        dtype = dtype_of(tensor.data_type)
        if tensor.HasField("raw_data"):
            return np.frombuffer(tensor.raw_data, dtype).reshape(tensor.dims)
        if dtype != np.float16:  # Which is stored as its bits.
            numbers = max((getattr(tensor, field) for field in _NUMBER_FIELDS), key=len)
            return np.fromiter(numbers, dtype, len(numbers)).reshape(tensor.dims)
    from onnx.numpy_helper import to_array

    return to_array(tensor)


def value_of(attribute: pb.AttributeProto) -> Any:
    """A number, text, a message, or a list of one of those."""
    kind = pb.AttributeProto.AttributeType.Name(attribute.type).lower()
    if attribute.ref_attr_name or kind == "undefined":
        raise ValueError(f"its attribute {attribute.name!r} has no value")
    if kind.endswith("s"):
        return [*map(_decoded, getattr(attribute, kind))]
    return _decoded(getattr(attribute, _SHORT_FIELDS.get(kind, kind)))


def _decoded(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
