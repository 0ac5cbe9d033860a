"""The GGUF container: metadata, a table of tensors, then their data.

Every count, length and offset is checked against the size of the file before it is used. In a large
file a damaged count may still fit, so the header has limits of its own too.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kernport as kp
from kernport.formats import format_numbered
from kernport_llm.checkpoint import Tensor
from kernport_llm.files.damage import cut_short, head_of, refuse_lookalike, refuse_unfilled
from kernport_llm.files.mapping import map_file, mapped_tensor
from kernport_llm.files.settings import Settings

MAGIC = b"GGUF"
ALIGNMENT = 32  # unless the metadata gives another

_VERSIONS = (2, 3)
_MOST_DIMENSIONS = 4
_MOST_NESTING = 8
_LONGEST_NAME = 65_535
# The largest vocabularies come to about a million values, in 20 MiB.
_MOST_VALUES = 1 << 23
_MOST_ENTRIES = 1 << 17  # keys, tensors or inner arrays
_LARGEST_HEADER = 256 << 20

# Metadata types by number, the scalars with their `struct` codes.
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")

_SHARD_NAME = re.compile(
    r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.I
)


@dataclass(frozen=True)
class GGUFFile:
    metadata: Settings
    tensors: dict[str, Tensor]
    #: Each key's type and value as the file stores them, for a copy that loses nothing.
    stored: dict[str, memoryview]
    paths: list[Path]


def read_gguf(path: Path) -> GGUFFile:
    """Parse a file, or all the shards of which it is one. The tensors stay mapped, read-only."""
    given = _read_file(path)
    if given.metadata.get("split.count", 0) in (0, 1):
        return _joined([given])
    count, names = given.metadata.size("split.count"), shard_names(path.name)
    if len(names) != count:
        raise kp.FileError(
            f"{path} is one of {count} shards, and the others are found by their names, "
            f"which must end as -00001-of-{count:05}.gguf does"
        )
    paths = [path.with_name(name) for name in names]
    if missing := [each.name for each in paths if not each.is_file()]:
        raise kp.FileError(f"{path.parent} lacks the shard {missing[0]!r}")
    shards = [given if each == path else _read_file(each) for each in paths]
    total = sum(len(shard.tensors) for shard in shards)
    for index, shard in enumerate(shards):
        stated = [shard.metadata.get(f"split.{key}") for key in ("no", "count", "tensors.count")]
        if stated != [index, count, total]:
            raise kp.FormatError(
                f"the shards of {path} do not belong together: {paths[index].name} is not "
                f"shard {index + 1} of {count} of a model with their {total} tensors"
            )
    return _joined(shards)


def shard_names(name: str) -> list[str]:
    """The names of all the files of a model, given that of one."""
    if (
        not (parts := _SHARD_NAME.fullmatch(name))
        or not "00000" < parts["number"] <= parts["count"]
    ):
        return [name]
    numbers = range(1, int(parts["count"]) + 1)
    return [f"{parts['stem']}-{n:05}-of-{parts['count']}{parts['suffix']}" for n in numbers]


def _joined(shards: list[GGUFFile]) -> GGUFFile:
    first, tensors = shards[0], {}
    for shard in shards:
        for name, tensor in shard.tensors.items():
            if name in tensors:
                raise kp.FormatError(f"{shard.paths[0]}: an earlier shard has {name!r} too")
            tensors[name] = tensor
    stored = {key: value for key, value in first.stored.items() if not key.startswith("split.")}
    metadata = Settings(first.metadata.path, {key: first.metadata.get(key) for key in stored})
    return GGUFFile(metadata, tensors, stored, [shard.paths[0] for shard in shards])


def _read_file(path: Path) -> GGUFFile:
    if not (head := head_of(path)).startswith(MAGIC):
        refuse_lookalike(path, "a GGUF file")
        hint = ": it is safetensors; give the folder that holds it and config.json"
        raise kp.FormatError(f"{path} is not a GGUF file" + (hint if head[8:10] == b'{"' else ""))
    reader = _Reader(path, map_file(path))

    _, version, tensor_count, key_count = reader.unpack("4sIQQ")
    if version not in _VERSIONS:
        if int.from_bytes(version.to_bytes(4, "little"), "big") in _VERSIONS:
            raise kp.Unsupported(f"{path}: GGUF in big-endian byte order is not supported")
        raise kp.Unsupported(f"{path}: GGUF version {version} is not supported")

    values, stored = reader.metadata(key_count)
    metadata = Settings(path, values)
    alignment = metadata.size("general.alignment", ALIGNMENT)
    if alignment.bit_count() != 1:
        raise reader.damaged(f"its alignment, {alignment}, is not a power of two")
    tensors = reader.tensors(tensor_count, alignment)
    refuse_unfilled(path, tensors.values())
    return GGUFFile(metadata, tensors, stored, [path])


class _Reader:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._at = 0
        self._section = "header"
        self._counts = {"values": 0, "entries": 0}

    def damaged(self, cause: str) -> kp.FormatError:
        return kp.FormatError(f"{self._path} is damaged: {cause}")

    def metadata(self, count: int) -> tuple[dict[str, Any], dict[str, memoryview]]:
        self._section = "metadata"
        self._admit(count, "entries", _MOST_ENTRIES)
        values: dict[str, Any] = {}
        stored = {}
        for _ in range(count):
            key, start = self._name(), self._at
            if key in values:
                raise self.damaged(f"the key {key!r} appears twice")
            (kind,) = self.unpack("I")
            (values[key],) = self._values(kind, 1)
            stored[key] = memoryview(self._data)[start : self._at]
        return values, stored

    def tensors(self, count: int, alignment: int) -> dict[str, Tensor]:
        self._section = "table of tensors"
        self._admit(count, "entries", _MOST_ENTRIES)
        entries = sorted((self._tensor_entry() for _ in range(count)), key=lambda entry: entry[0])
        data_start = self._at + -self._at % alignment

        tensors: dict[str, Tensor] = {}
        end_of_last = 0
        for offset, size, name, shape, format in entries:
            if name in tensors:
                raise self.damaged(f"the tensor {name!r} appears twice")
            if offset % alignment or offset < end_of_last:
                raise self.damaged(f"the tensor {name!r} is misaligned or overlaps another")
            end_of_last, start = offset + size, data_start + offset
            if start + size > len(self._data):
                needed = data_start + max(entry[0] + entry[1] for entry in entries)
                raise self._ends_inside(f"tensor {name!r}, and should have {needed:,} bytes")
            tensors[name] = mapped_tensor(name, format, shape, self._data, start, start + size)
        return tensors

    def unpack(self, codes: str) -> tuple[Any, ...]:
        layout = struct.Struct("<" + codes)
        self._expect(layout.size)
        self._at += layout.size
        return layout.unpack_from(self._data, self._at - layout.size)

    def _tensor_entry(self) -> tuple[int, int, str, tuple[int, ...], str]:
        name = self._name()
        (dimensions,) = self.unpack("I")
        if not 1 <= dimensions <= _MOST_DIMENSIONS:
            raise self.damaged(f"the tensor {name!r} has {dimensions} dimensions")
        shape = self.unpack(f"{dimensions}Q")[::-1]  # GGUF lists the fastest axis first
        ggml_type, offset = self.unpack("IQ")
        if 0 in shape:
            raise self.damaged(f"the tensor {name!r} has a dimension of zero")

        if (format := format_numbered(ggml_type)) is None:
            raise kp.Unsupported(
                f"{self._path}: the tensor {name!r} has ggml type {ggml_type}, "
                "which is not supported"
            )
        if shape[-1] % format.block:
            raise self.damaged(f"the rows of {name!r} do not split into {format.name} blocks")
        return offset, format.row_bytes(math.prod(shape)), name, shape, format.name

    def _values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        self._admit(count, "values", _MOST_VALUES)
        if kind in _SCALARS:
            return list(self.unpack(f"{count}{_SCALARS[kind]}"))
        if kind == _STRING:
            return self._strings(count)
        if kind != _ARRAY:
            raise self.damaged(f"its metadata has a value of the unknown type {kind}")
        if depth == _MOST_NESTING:
            raise self.damaged("its metadata has arrays nested too deeply")
        self._admit(count, "entries", _MOST_ENTRIES)
        headers = (self.unpack("IQ") for _ in range(count))
        return [self._values(kind, length, depth + 1) for kind, length in headers]

    def _name(self) -> str:
        (name,) = self._strings(1)
        if not 0 < len(name) <= _LONGEST_NAME:
            raise self.damaged(f"its {self._section} has a name of {len(name):,} characters")
        return name

    def _strings(self, count: int) -> list[str]:
        # A vocabulary and its merges are several hundred thousand strings, hence the bare loop.
        data, at, length_at = self._data, self._at, _LENGTH.unpack_from
        end = min(len(data), _LARGEST_HEADER)
        strings = []
        for _ in range(count):
            at = start = at + 8
            if start > end or (at := start + length_at(data, start - 8)[0]) > end:
                self._expect(at - self._at)
            strings.append(data[start:at].decode(errors="replace"))
        self._at = at
        return strings

    def _admit(self, count: int, things: str, limit: int) -> None:
        self._expect(count)
        self._counts[things] += count
        if self._counts[things] > limit:
            raise self.damaged(f"its header is past the limit of {limit:,} {things}")

    def _expect(self, size: int) -> None:
        if self._at + size > len(self._data):
            raise self._ends_inside(self._section)
        if self._at + size > _LARGEST_HEADER:
            raise self.damaged(f"its header is past the limit of {_LARGEST_HEADER >> 20} MiB")

    def _ends_inside(self, section: str) -> kp.FormatError:
        return cut_short(self._path, f"it ends at byte {len(self._data):,}, inside its {section}")
