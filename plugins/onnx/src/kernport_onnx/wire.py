"""Parses a model without copying its weights, by walking protobuf's wire format round them."""

from collections.abc import Iterator
from typing import NamedTuple

from kernport_onnx.messages import pb

#: The location of external data that lies in the model's own file. No path has a NUL in it.
OWN_FILE = "\0"

#: Smaller tensors stay in the message, where the version converter can read shapes from them.
LEAST_MAPPED = 1 << 14

_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_TO_WEIGHTS = (
    pb.ModelProto.GRAPH_FIELD_NUMBER,
    pb.GraphProto.INITIALIZER_FIELD_NUMBER,
    pb.TensorProto.RAW_DATA_FIELD_NUMBER,
)


class _Field(NamedTuple):
    number: int
    start: int
    contents: int
    stop: int


def parse_model(data: memoryview) -> pb.ModelProto:
    """The model, in which each large initializer has become external data in `OWN_FILE`."""
    return pb.ModelProto.FromString(_without_weights(data, 0, len(data), _TO_WEIGHTS))


def _without_weights(data: memoryview, start: int, stop: int, path: tuple[int, ...]) -> bytes:
    pieces: list[bytes | memoryview] = []
    for field in _fields(data, start, stop):
        if field.number != path[0] or field.stop - field.contents < LEAST_MAPPED:
            continue
        pieces.append(data[start : field.start])
        start = field.stop
        if inner := path[1:]:
            message = _without_weights(data, field.contents, field.stop, inner)
            pieces += _encode(field.number << 3 | _LENGTH_PREFIXED), _encode(len(message)), message
        else:
            pieces.append(_reference_to(field))
    return b"".join([*pieces, data[start:stop]])


def _reference_to(field: _Field) -> bytes:
    """Fields that join the tensor's others, as protobuf merges messages that are concatenated."""
    tensor = pb.TensorProto()
    place = {"location": OWN_FILE, "offset": field.contents, "length": field.stop - field.contents}
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor.SerializeToString()


def _fields(data: memoryview, at: int, stop: int) -> Iterator[_Field]:
    while (start := at) < stop:
        key, contents = _decode(data, at)
        if key & 7 == _LENGTH_PREFIXED:
            length, contents = _decode(data, contents)
            at = contents + length
        elif key & 7 == _VARINT:
            _, at = _decode(data, contents)
        elif key & 7 in _FIXED_WIDTHS:
            at = contents + _FIXED_WIDTHS[key & 7]
        else:
            raise ValueError(f"byte {start} begins no field")
        if at > stop:
            raise ValueError(f"the field at byte {start} is cut short")
        yield _Field(key >> 3, start, contents, at)


def _decode(data: memoryview, at: int) -> tuple[int, int]:
    """A number of up to ten 7-bit groups, and the place after it."""
    number = 0
    for index, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, at + index + 1
    raise ValueError(f"the number at byte {at} is cut short")


def _encode(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, number.bit_length(), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
