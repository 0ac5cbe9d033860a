"""A model's file and those of its external data, mapped into memory."""

import mmap
import os
import zlib
from pathlib import Path, PureWindowsPath
from typing import Any, TypeAlias, cast

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

import kernport as kp
from kernport_onnx.messages import array_of, dtype_of, pb
from kernport_onnx.opsets import opsets_of
from kernport_onnx.values import frozen, is_numeric
from kernport_onnx.wire import OWN_FILE, parse_model

Source: TypeAlias = str | os.PathLike[str] | bytes | pb.ModelProto

#: A smaller file is copied into memory, and may then change.
LEAST_READ_IN_PLACE = 1 << 20


class ModelFile:
    """The model's message, and its tensors as read-only arrays."""

    def __init__(self, source: Source) -> None:
        if isinstance(source, pb.ModelProto):
            source = source.SerializeToString()
        if not isinstance(source, str | os.PathLike | bytes):
            raise kp.DTypeError(f"a model is a path or bytes, not {type(source).__name__}")
        self._path = None if isinstance(source, bytes) else Path(source).absolute()
        self._mapped: dict[Path, os.stat_result] = {}
        contents = source if isinstance(source, bytes) else self._map(Path(source).absolute())
        self._contents = {OWN_FILE: contents}
        self._checksum: int | None = None
        name = "the data" if isinstance(source, bytes) else source
        try:
            self.model = parse_model(memoryview(self._contents[OWN_FILE]))
        except (DecodeError, ValueError) as error:
            raise kp.FormatError(f"{name} is damaged, or is no ONNX model: {error}") from None
        if not (self.model.graph.output and self.model.opset_import):
            raise kp.FormatError(f"{name} is no whole ONNX model: it lacks outputs or an opset")

    @property
    def opset(self) -> int | None:
        """That of the default domain, before any conversion."""
        return opsets_of(self.model).get("")

    @property
    def source(self) -> Path | bytes:
        """What another process can read the model from."""
        own, *external = self._contents.values()
        return own if isinstance(own, bytes) and not external else cast(Path, self._path)

    def checksum(self) -> int:
        """Of the model and its external data."""
        self.check_unchanged()
        if self._checksum is None:
            checksum = 0
            for contents in [*self._contents.values()]:
                checksum = zlib.crc32(contents, checksum)
            self._checksum = checksum
            self._give_back()
        return self._checksum

    def array(self, tensor: pb.TensorProto | pb.SparseTensorProto) -> NDArray[Any]:
        name = tensor.name if isinstance(tensor, pb.TensorProto) else tensor.values.name
        try:
            if any(size < 0 for size in tensor.dims):
                raise ValueError(f"its shape is {list(tensor.dims)}")
            array = (
                self._dense(tensor) if isinstance(tensor, pb.TensorProto) else self._sparse(tensor)
            )
        except kp.KernportError as error:
            raise type(error)(f"tensor {name!r}: {error}") from None
        except (ValueError, TypeError, LookupError, MemoryError) as error:
            raise kp.FormatError(f"tensor {name!r} is damaged: {error}") from None
        return frozen(array)  # type: ignore[no-any-return]

    def check_unchanged(self) -> None:
        """A mapping outlives the removal of its file, but shows whatever is written into it."""
        for path, then in self._mapped.items():
            try:
                now = path.stat()
            except OSError:
                continue
            differs = (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
            if differs and os.path.samestat(now, then):
                raise kp.FileError(f"{path} was overwritten after it was loaded; load it again")

    def aligned(self, array: NDArray[Any]) -> NDArray[Any]:
        """A file holds a tensor at any offset. If that takes a copy, its pages are given back."""
        if not array.flags.aligned:
            array = frozen(array.copy())
            self._give_back()
        return array

    def _give_back(self) -> None:
        for contents in [*self._contents.values()]:
            if isinstance(contents, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
                contents.madvise(mmap.MADV_DONTNEED)

    def _dense(self, tensor: pb.TensorProto) -> NDArray[Any]:
        if not tensor.external_data:
            return array_of(tensor)
        data = self._external({entry.key: entry.value for entry in tensor.external_data})
        dtype = dtype_of(tensor.data_type)
        if is_numeric(dtype):
            return np.frombuffer(data, dtype).reshape(tensor.dims)
        packed = pb.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(data))
        return array_of(packed)

    def _sparse(self, tensor: pb.SparseTensorProto) -> NDArray[Any]:
        values, indices = self._dense(tensor.values), self._dense(tensor.indices)
        array = np.zeros(tensor.dims, values.dtype)
        array.put(
            indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape),
            values,
        )
        return array

    def _external(self, place: dict[str, str]) -> memoryview:
        if (location := place["location"]) not in self._contents:
            self._contents[location] = self._map(self._beside(location))
        contents = memoryview(self._contents[location])
        start = int(place.get("offset", 0))
        stop = start + int(place["length"]) if "length" in place else len(contents)
        if not 0 <= start <= stop <= len(contents):
            raise kp.FormatError(
                f"it needs bytes {start} to {stop} of {location}, which has {len(contents)}"
            )
        return contents[start:stop]

    def _beside(self, location: str) -> Path:
        """A model may read only from its own folder, or from that to which it is itself a link."""
        if self._path is None:
            raise kp.FileError(f"its data is in {location}, so the model must be given by its path")
        written = PureWindowsPath(location)  # Which knows both kinds of separator and of root.
        if not (written.anchor or ".." in written.parts):
            path = Path(os.path.realpath(self._path.parent / location))
            homes = self._path.parent.resolve(), self._path.resolve().parent
            if any(map(path.is_relative_to, homes)):
                return path
        raise kp.FormatError(f"its data is in {location}, outside the model's folder")

    def _map(self, path: Path) -> mmap.mmap | bytes:
        try:
            with path.open("rb") as file:
                if (status := os.fstat(file.fileno())).st_size < LEAST_READ_IN_PLACE:
                    return file.read()
                self._mapped[path] = status
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise kp.FileError(f"cannot read {path}: {error.strerror}") from None
