"""Writing a GGUF file, whole or not at all.

The gguf package's writer wants each tensor in memory at once, and cannot copy every value exactly.
"""

import math
import os
import struct
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import kernport as kp
from kernport_llm.files.gguf import ALIGNMENT, MAGIC

_VERSION = 3
# The metadata type, and its `struct` code, that readers expect of each Python type.
_SINGLE = {int: (4, "I"), float: (6, "f"), bool: (7, "?"), str: (8, "")}
_IN_ARRAY = _SINGLE | {int: (5, "i")}
_ARRAY = 9


class Outgoing(NamedTuple):
    name: str
    format: str
    shape: tuple[int, ...]
    pieces: Iterable[Any]  # buffers, which are asked for only as they are written

    @property
    def nbytes(self) -> int:
        return kp.FORMATS[self.format].row_bytes(math.prod(self.shape))


def stored(value: Any) -> bytes:
    """A metadata value's type and bytes."""
    if isinstance(value, list):
        kind, code = _IN_ARRAY[type(value[0]) if value else str]
        return struct.pack("<IIQ", _ARRAY, kind, len(value)) + _packed(value, code)
    kind, code = _SINGLE[type(value)]
    return struct.pack("<I", kind) + _packed([value], code)


def write_gguf(
    path: Path, metadata: Mapping[str, bytes | memoryview], tensors: Sequence[Outgoing]
) -> None:
    """`metadata` holds values as `stored` gives them."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".kernport-") as folder:
        draft = Path(folder, "unfinished")
        with draft.open("wb") as file:
            for pieces in [_header(metadata, tensors), *(tensor.pieces for tensor in tensors)]:
                file.writelines(pieces)
                file.write(bytes(-file.tell() % ALIGNMENT))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def _header(
    metadata: Mapping[str, bytes | memoryview], tensors: Sequence[Outgoing]
) -> Iterable[bytes]:
    entries = {key: value for key, value in metadata.items() if key != "general.alignment"}
    yield struct.pack("<4sIQQ", MAGIC, _VERSION, len(tensors), len(entries))
    for key, value in entries.items():
        yield _string(key) + value
    offset = 0
    for tensor in tensors:
        axes, kind = len(tensor.shape), kp.FORMATS[tensor.format].ggml_type
        yield _string(tensor.name)
        yield struct.pack(f"<I{axes}QIQ", axes, *tensor.shape[::-1], kind, offset)
        offset += tensor.nbytes + -tensor.nbytes % ALIGNMENT


def _packed(values: list[Any], code: str) -> bytes:
    return struct.pack(f"<{len(values)}{code}", *values) if code else b"".join(map(_string, values))


def _string(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded
