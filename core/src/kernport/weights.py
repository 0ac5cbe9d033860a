"""Immutable matrices in the formats that model files use."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from kernport import k_quants
from kernport.arguments import as_integer, refuse_masked
from kernport.errors import DTypeError, ShapeError
from kernport.formats import WRITABLE, Format, find_format
from kernport.ownership import frozen, is_frozen, owner_of

T = TypeVar("T")

_NUMPY_FORMATS = {"f32": np.float32, "f16": np.float16, "i8": np.int8}


class Weights:
    """A matrix of `shape` (rows, columns), whose `data` holds the bytes as GGUF stores them.

    Memory that nothing can write to, such as `bytes` or a mapped file, is used in place. Any other
    is copied. `on_prepared` is called whenever a backend has made a form of its own, which is the
    moment to give a mapped file's pages back. `data` may also be a function that gives the bytes,
    the same each time. They are then made when needed, and dropped at that same moment.
    """

    def __init__(
        self,
        format: str,
        shape: tuple[int, int],
        data: Any,
        on_prepared: Callable[[], None] | None = None,
    ) -> None:
        self._on_prepared = on_prepared
        layout = find_format(format)
        if np.shape(shape) != (2,) or min(shape := _as_matrix_shape(shape)) < 0:
            raise ShapeError(f"Weights need a shape of (rows, columns), not {shape}")
        self._format, self._shape = layout.name, shape
        self._make_data = data if callable(data) else None
        self._data = None if callable(data) else _as_rows(_kept(data), layout, shape)
        self._prepared: dict[Hashable, object] = {}

    @property
    def format(self) -> str:
        return self._format

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def data(self) -> NDArray[np.uint8]:
        """The portable bytes, one row of the array to a row of the matrix."""
        if (data := self._data) is None:
            assert self._make_data
            data = self._data = _as_rows(self._make_data(), find_format(self.format), self.shape)
        return data

    def prepared(self, key: Hashable, prepare: Callable[[], T]) -> T:
        """A backend's own form of the matrix: made on first use, and dropped with the matrix."""
        if key not in self._prepared:
            self._prepared.setdefault(key, prepare())
            if self._make_data:
                self._data = None
            if self._on_prepared:
                self._on_prepared()
        return cast(T, self._prepared[key])

    def decode(self, rows: Any) -> NDArray[np.float32]:
        """The rows that a slice or an array of indices selects, as new float32 values."""
        data: NDArray[np.uint8] = self.data[rows]
        if self.format in _NUMPY_FORMATS:
            return data.view(_NUMPY_FORMATS[self.format]).astype(np.float32)
        if self.format == "bf16":
            return np.left_shift(data.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
        if data.size == 0:
            return np.empty((*data.shape[:-1], self.shape[1]), np.float32)
        if (layout := find_format(self.format)).decode:
            values = np.array(layout.decode(data.reshape(-1, layout.block_bytes)), np.float32)
            return values.reshape(*data.shape[:-1], self.shape[1])
        from gguf import quants

        with np.errstate(invalid="ignore"):
            return quants.dequantize(data, _ggml_type(self.format))

    def __reduce__(self) -> tuple[Any, ...]:
        return Weights, (self.format, self.shape, self.data.tobytes())

    def __repr__(self) -> str:
        return f"Weights({self.format!r}, {self.shape})"


def encode(values: NDArray[Any], format: str) -> NDArray[np.uint8]:
    """Rows of values as a format's bytes."""
    if format in _NUMPY_FORMATS:
        return values.astype(_NUMPY_FORMATS[format], order="C").view(np.uint8)
    values = np.ascontiguousarray(values, np.float32)
    if (layout := find_format(format)).encode:
        return layout.encode(values.reshape(-1, layout.block)).reshape(*values.shape[:-1], -1)
    if format not in WRITABLE:
        return k_quants.encode(values, format)
    from gguf import quants

    return quants.quantize(values, _ggml_type(format))


def _as_matrix_shape(shape: Any) -> tuple[int, int]:
    return as_integer("rows", shape[0]), as_integer("columns", shape[1])


def _as_rows(data: Any, layout: Format, shape: tuple[int, int]) -> NDArray[np.uint8]:
    raw, rows, row_bytes = _as_bytes(data), shape[0], layout.row_bytes(shape[1])
    if raw.size != rows * row_bytes:
        raise ShapeError(
            f"{layout.name} weights of shape {shape} take {rows * row_bytes} bytes, "
            f"but the data has {raw.size}"
        )
    if not is_frozen(raw) or raw.ctypes.data % _field_alignment(layout.block_bytes):
        raw = frozen(raw.copy())
    return raw.reshape(rows, row_bytes)


def _kept(data: Any) -> NDArray[np.uint8]:
    """NumPy's own memory is never safe: its flag can be set again, and older views ignore it."""
    raw = _as_bytes(data)
    return frozen(raw.copy()) if isinstance(owner_of(raw), np.ndarray) else raw


def _as_bytes(data: Any) -> NDArray[np.uint8]:
    refuse_masked("data", data)
    if isinstance(data, np.ndarray) and not data.dtype.isnative:
        data = frozen(data.astype(data.dtype.newbyteorder("=")))
    try:
        if isinstance(data, np.ndarray):
            return np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        return np.frombuffer(data, np.uint8)
    except (TypeError, BufferError) as error:
        raise DTypeError(f"the data of Weights must be bytes: {error}") from error


def _field_alignment(block_bytes: int) -> int:
    """No block holds a number wider than four bytes, or than the block's size allows."""
    return min(4, block_bytes & -block_bytes)


def _ggml_type(format: str) -> Any:
    from gguf import GGMLQuantizationType

    return GGMLQuantizationType[format.upper()]
