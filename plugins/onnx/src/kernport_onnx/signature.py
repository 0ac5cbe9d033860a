"""What a model takes and gives, and the check of feeds against that."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import kernport as kp
from kernport.dtypes import DType
from kernport.exchange import to_array
from kernport_onnx.messages import dtype_of, pb
from kernport_onnx.values import is_numeric

Dimension = int | str | None


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. `name`, `type` and `shape` are as in onnxruntime."""

    name: str
    #: Such as "tensor(float)" or "seq(tensor(int64))".
    type: str
    #: A size, a name or None for each axis. Empty also where the model states no rank.
    shape: list[Dimension]
    #: That of the tensor, also within a sequence or an optional. None for a map.
    dtype: DType | None
    has_rank: bool

    @classmethod
    def of(cls, value: pb.ValueInfoProto) -> "NodeArg":
        try:
            text, tensor = _described(value.type)
        except (KeyError, ValueError):
            raise kp.FormatError(f"{value.name!r} has an unknown element type") from None
        if tensor is None or not tensor.elem_type:
            return cls(value.name, text, [], None, False)
        dtype = dtype_of(tensor.elem_type)
        if "seq" in text:
            return cls(value.name, text, [], dtype, False)
        shape = [_dimension(each) for each in tensor.shape.dim]
        return cls(value.name, text, shape, dtype, tensor.HasField("shape"))

    @property
    def is_numeric(self) -> bool:
        return self.type.startswith("tensor") and self.dtype is not None and is_numeric(self.dtype)

    @property
    def is_optional(self) -> bool:
        return self.type.startswith("optional")

    @property
    def holds_maps(self) -> bool:
        """A graph has a map, or a sequence of them, as dicts in an array of objects."""
        return "map(" in self.type

    def taken_from(self, feeds: Mapping[str, Any]) -> Any:
        """This input's feed, as the model needs it."""
        if (feed := feeds.get(self.name)) is None and not self.is_optional:
            raise kp.InvalidArgument(f"input {self.name!r} is missing from the feeds")
        if self.holds_maps and feed is not None:
            return np.array(feed, object)
        if self.dtype is None or feed is None:
            return feed
        if "seq" not in self.type:
            return self._tensor(feed, self.dtype)
        if not isinstance(feed, list | tuple):
            raise kp.DTypeError(f"input {self.name!r} must be a list, as its type is {self.type}")
        return [self._tensor(each, self.dtype) for each in feed]

    def _tensor(self, feed: Any, dtype: DType) -> Any:
        if type(feed) is not np.ndarray or feed.dtype != dtype:
            feed = self._converted(feed, dtype)
        if self.has_rank and (
            feed.ndim != len(self.shape)
            or any(
                type(n) is int and n != size for n, size in zip(self.shape, feed.shape, strict=True)
            )
        ):
            raise kp.ShapeError(
                f"input {self.name!r} has shape {[*feed.shape]}, but the model needs {self.shape}"
            )
        return feed

    def _converted(self, feed: Any, dtype: DType) -> Any:
        """Lists and numbers take the model's dtype. Arrays must have it already."""
        try:
            array = feed if isinstance(feed, kp.DeviceArray) else to_array(feed)
            if not hasattr(feed, "dtype") and (
                array.dtype.kind != "f" or dtype.kind in "fV" or not array.size
            ):
                return np.array(feed, dtype)
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise kp.DTypeError(f"input {self.name!r} is no {self.type}: {error}") from None
        if array.dtype == dtype:
            return array
        if array.dtype.newbyteorder("=") == dtype or array.dtype.kind + dtype.kind in ("UO", "TO"):
            return array.astype(dtype)
        raise kp.DTypeError(
            f"input {self.name!r} has dtype {array.dtype}, but the model needs {self.type}"
        )


def _described(kind: pb.TypeProto) -> tuple[str, pb.TypeProto.Tensor | None]:
    match kind.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({_element(kind.tensor_type.elem_type)})", kind.tensor_type
        case "sequence_type" | "optional_type" as field:
            text, tensor = _described(getattr(kind, field).elem_type)
            return f"{'seq' if field == 'sequence_type' else 'optional'}({text})", tensor
        case "map_type":
            text, _ = _described(kind.map_type.value_type)
            return f"map({_element(kind.map_type.key_type)},{text})", None
    return "unknown", None


def _element(element_type: int) -> str:
    return pb.TensorProto.DataType.Name(element_type).lower()


def _dimension(dimension: Any) -> Dimension:
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return int(dimension.dim_value)
    return dimension.dim_param or None
