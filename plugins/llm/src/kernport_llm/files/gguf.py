"""The GGUF container: metadata, a table of tensors, then their data.

Every count, length and offset is checked against the size of the file before it is used.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

import kernport as kp
from kernport_llm.checkpoint import Tensor
from kernport_llm.files.mapping import map_file, mapped_tensor
from kernport_llm.files.settings import Settings

_VERSIONS = (2, 3)
_MOST_DIMENSIONS = 4
_MOST_NESTING = 8

# Metadata types by number, the scalars with their `struct` codes.
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")

_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
    b"<!doctype html": "a web page; download the model again, from its direct link",
    b"<html": "a web page; download the model again, from its direct link",
    b"lmgg": "in the old GGML format",
    b"fmgg": "in the old GGML format",
    b"tjgg": "in the old GGML format",
}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


@dataclass(frozen=True)
class GGUFFile:
    metadata: Settings
    tensors: dict[str, Tensor]


def read_gguf(path: Path) -> GGUFFile:
    """Parse the header. The tensors stay in the file, mapped read-only."""
    with path.open("rb") as file:
        _check_magic(path, file.read(64))
    reader = _Reader(path, map_file(path))

    _, version, tensor_count, key_count = reader.unpack("4sIQQ")
    if version not in _VERSIONS:
        if int.from_bytes(version.to_bytes(4, "little"), "big") in _VERSIONS:
            raise kp.Unsupported(f"{path}: GGUF in big-endian byte order is not supported")
        raise kp.Unsupported(f"{path}: GGUF version {version} is not supported")

    metadata = Settings(path, reader.metadata(key_count))
    alignment = metadata.size("general.alignment", 32)
    if alignment.bit_count() != 1:
        raise reader.damaged(f"its alignment, {alignment}, is not a power of two")
    return GGUFFile(metadata, reader.tensors(tensor_count, alignment))


def _check_magic(path: Path, head: bytes) -> None:
    if head.startswith(b"GGUF"):
        return
    what = "empty" if not head else None
    if path.suffix == ".safetensors":
        what = "one part of a model; give the folder that holds it and config.json"
    for start, lookalike in _LOOKALIKES.items():
        if head.lstrip().lower().startswith(start):
            what = lookalike
    raise kp.FormatError(f"{path} is not a GGUF file" + (f": it is {what}" if what else ""))


class _Reader:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._at = 0
        self._section = "header"

    def damaged(self, cause: str) -> kp.FormatError:
        return kp.FormatError(f"{self._path} is damaged: {cause}")

    def metadata(self, count: int) -> dict[str, Any]:
        self._section = "metadata"
        self._expect(count * _LENGTH.size)
        values: dict[str, Any] = {}
        for _ in range(count):
            (key,) = self._strings(1)
            if key in values:
                raise self.damaged(f"the key {key!r} appears twice")
            (kind,) = self.unpack("I")
            (values[key],) = self._values(kind, 1)
        return values

    def tensors(self, count: int, alignment: int) -> dict[str, Tensor]:
        self._section = "table of tensors"
        self._expect(count * _LENGTH.size)
        entries = [self._tensor_entry() for _ in range(count)]
        data_start = self._at + -self._at % alignment

        tensors: dict[str, Tensor] = {}
        end_of_last = 0
        for offset, name, shape, format in sorted(entries, key=lambda entry: entry[0]):
            if name in tensors:
                raise self.damaged(f"the tensor {name!r} appears twice")
            if offset % alignment or offset < end_of_last:
                raise self.damaged(f"the tensor {name!r} is misaligned or overlaps another")
            size = math.prod(shape) // format.block * format.block_bytes
            end_of_last = offset + size
            self._section, self._at = f"tensor {name!r}", data_start + offset
            self._expect(size)
            extent = self._at, self._at + size
            tensors[name] = mapped_tensor(name, format.name, shape, self._data, *extent)
        return tensors

    def unpack(self, codes: str) -> tuple[Any, ...]:
        layout = struct.Struct("<" + codes)
        self._expect(layout.size)
        self._at += layout.size
        return layout.unpack_from(self._data, self._at - layout.size)

    def _tensor_entry(self) -> tuple[int, str, tuple[int, ...], kp.Format]:
        (name,) = self._strings(1)
        (dimensions,) = self.unpack("I")
        if not 1 <= dimensions <= _MOST_DIMENSIONS:
            raise self.damaged(f"the tensor {name!r} has {dimensions} dimensions")
        shape = self.unpack(f"{dimensions}Q")[::-1]  # GGUF lists the fastest axis first
        ggml_type, offset = self.unpack("IQ")
        if 0 in shape:
            raise self.damaged(f"the tensor {name!r} has a dimension of zero")

        format = next((f for f in kp.FORMATS.values() if f.ggml_type == ggml_type), None)
        if format is None:
            raise kp.Unsupported(
                f"{self._path}: the tensor {name!r} has ggml type {ggml_type}, "
                "which is not supported"
            )
        if shape[-1] % format.block:
            raise self.damaged(f"the rows of {name!r} do not split into {format.name} blocks")
        return offset, name, shape, format

    def _values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        self._expect(count)
        if kind in _SCALARS:
            return list(self.unpack(f"{count}{_SCALARS[kind]}"))
        if kind == _STRING:
            return self._strings(count)
        if kind != _ARRAY:
            raise self.damaged(f"its metadata has a value of the unknown type {kind}")
        if depth == _MOST_NESTING:
            raise self.damaged("its metadata has arrays nested too deeply")
        headers = (self.unpack("IQ") for _ in range(count))
        return [self._values(kind, length, depth + 1) for kind, length in headers]

    def _strings(self, count: int) -> list[str]:
        # A vocabulary and its merges are several hundred thousand strings, hence the bare loop.
        data, at, size, length_at = self._data, self._at, len(self._data), _LENGTH.unpack_from
        strings = []
        for _ in range(count):
            start = at + 8
            if start > size or (at := start + length_at(data, at)[0]) > size:
                raise self._cut_short()
            strings.append(data[start:at].decode(errors="replace"))
        self._at = at
        return strings

    def _expect(self, size: int) -> None:
        if self._at + size > len(self._data):
            raise self._cut_short()

    def _cut_short(self) -> kp.FormatError:
        return kp.FormatError(
            f"{self._path} is cut short or damaged: "
            f"it ends at byte {len(self._data)}, inside its {self._section}"
        )
