"""NumPy's view arithmetic for arrays whose memory NumPy does not hold."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from kernport.dtypes import DType
from kernport.errors import InvalidArgument, OutOfRange, ShapeError, Unsupported

Shape: TypeAlias = tuple[int, ...]


class Symbolic(ABC):
    """Stands for an integer in a traced shape, and computes and compares as one.

    `int`, `len` and `range` tie the trace to its present value, so operations do without them.
    """

    @abstractmethod
    def as_array(self, dtype: DType) -> "View":
        """Its value as a traced array with no axes."""


def dense_strides(shape: Shape, itemsize: int) -> Shape:
    """The strides of a C-contiguous array, in bytes."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def reshaped_strides(shape: Shape, strides: Shape, target: Shape, itemsize: int) -> Shape | None:
    """The strides that give the same elements the target shape, or None if that takes a copy."""
    if 0 in shape:
        return dense_strides(target, itemsize)
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    result, available, step = [], 1, itemsize
    for size in reversed(target):
        while available % size:
            outer_size, outer_stride = axes.pop()
            if available == 1:
                step = outer_stride
            elif outer_stride != step * available:
                return None
            available *= outer_size
        result.append(step)
        available, step = available // size, step * size
    return tuple(reversed(result))


@dataclass(frozen=True, eq=False, repr=False)
class View(NDArrayOperatorsMixin):
    """A strided window on some storage: the base of device arrays and traced tensors.

    Strides and the offset count bytes. Operators are kernport's operations.
    """

    storage: Any
    shape: Shape
    dtype: DType
    strides: Shape
    offset: int
    #: Whether it stands for a NumPy scalar, which `+=` replaces and does not change.
    is_scalar: bool = field(default=False, kw_only=True)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def start(self) -> int:
        """Where the first element lies, for comparing views that may share memory."""
        return self.offset

    def may_share_memory(self, other: Any) -> bool:
        return isinstance(other, View) and other.storage is self.storage

    @property
    def contiguous(self) -> bool:
        dense = dense_strides(self.shape, self.dtype.itemsize)
        axes = zip(self.shape, self.strides, dense, strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in axes)

    @property
    def T(self) -> Self:  # noqa: N802
        return self.transpose()

    @property
    def mT(self) -> Self:  # noqa: N802
        return self.swapaxes(-1, -2)

    def transpose(self, *axes: int | Sequence[int]) -> Self:
        order = [self._axis(axis) for axis in _unpack(axes)] or [*reversed(range(self.ndim))]
        if sorted(order) != list(range(self.ndim)):
            raise ShapeError(f"axes {_unpack(axes)} are no ordering of shape {self.shape}")
        shape, strides = (tuple(of[axis] for axis in order) for of in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides, is_scalar=False)

    def swapaxes(self, first: int, second: int) -> Self:
        order = list(range(self.ndim))
        order[self._axis(first)], order[self._axis(second)] = second, first
        return self.transpose(order)

    def reshape(self, *sizes: int | Sequence[int]) -> Self:
        shape = _unpack(sizes)
        if shape.count(-1) == 1 and (known := -math.prod(shape)) > 0:
            shape = tuple(self.size // known if size == -1 else size for size in shape)
        if math.prod(shape) != self.size or any(size < 0 for size in shape):
            raise ShapeError(f"cannot reshape {self.shape} into {_unpack(sizes)}")
        strides = reshaped_strides(self.shape, self.strides, shape, self.dtype.itemsize)
        if strides is None:
            return self.copy().reshape(shape)
        return replace(self, shape=shape, strides=strides, is_scalar=False)

    def broadcast_to(self, shape: Sequence[int]) -> Self:
        shape = _unpack([shape])
        pairs = list(zip(reversed(self.shape), reversed(shape), strict=False))
        fits = all(size == wanted or size == 1 for size, wanted in pairs)
        if not fits or self.ndim > len(shape) or any(size < 0 for size in shape):
            raise ShapeError(f"shape {self.shape} does not broadcast to {shape}")
        kept = zip(reversed(pairs), self.strides, strict=True)
        strides = [stride if size == wanted else 0 for (size, wanted), stride in kept]
        strides[:0] = [0] * (len(shape) - self.ndim)
        return replace(self, shape=shape, strides=tuple(strides), is_scalar=False)

    def copy(self) -> Self:
        return self.astype(self.dtype)

    def astype(self, dtype: Any) -> Self:
        from kernport import cast

        result: Self = cast(self, dtype)
        return result

    def __getitem__(self, key: Any) -> Self:
        view = self._view(key)
        if view.ndim or ... in (key if isinstance(key, tuple) else [key]):
            return view
        return replace(view.copy(), is_scalar=True)

    def _view(self, key: Any) -> Self:
        axes: list[tuple[int, int]] = []
        offset, old = self.offset, zip(self.shape, self.strides, strict=True)
        for index in self._index_per_axis(key):
            if index is None:
                axes.append((1, 0))
                continue
            size, stride = next(old)
            if isinstance(index, slice):
                start, count, step = _taken(index, size)
                axes.append((count, stride * step))
                offset += stride * start
            elif -size <= (index := _integer(index)) < size:
                offset += stride * (index + size if index < 0 else index)
            else:
                raise OutOfRange(f"index {index} is outside an axis of size {size}")
        shape, strides = tuple(size for size, _ in axes), tuple(stride for _, stride in axes)
        return replace(self, shape=shape, strides=strides, offset=offset, is_scalar=False)

    def __setitem__(self, key: Any, value: Any) -> None:
        from kernport.operations.ufuncs import assign

        assign(value, self._view(key))

    def __pow__(self, exponent: Any) -> Any:
        """For an array, NumPy takes `** 2` as a square, which is narrower for truth values."""
        if self.dtype == bool and type(exponent) is int and not self.is_scalar:
            return self.astype((np.ones(1, bool) ** exponent).dtype) ** exponent
        return super().__pow__(exponent)

    def __len__(self) -> int:
        return self.shape[0]

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        from kernport.operations.ufuncs import operation_for

        (out,) = options.pop("out", [None])
        if method != "__call__" or options or (ufunc.signature and ufunc is not np.matmul):
            raise Unsupported(f"numpy.{ufunc.__name__} cannot be applied so to {self!r}")
        out = None if getattr(out, "is_scalar", False) else out
        if operation := operation_for(ufunc, inputs):
            return operation(*inputs, out=out)
        return self._other_ufunc(ufunc, inputs, out)

    def _other_ufunc(self, ufunc: np.ufunc, inputs: Sequence[Any], out: Any) -> Any:
        raise Unsupported(f"numpy.{ufunc.__name__} cannot be applied to {self!r}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype}, {self.shape})"

    def _axis(self, axis: int) -> int:
        if not -self.ndim <= axis < self.ndim:
            raise ShapeError(f"shape {self.shape} has no axis {axis}")
        return axis % self.ndim

    def _index_per_axis(self, key: Any) -> list[Any]:
        indices = list(key) if isinstance(key, tuple) else [key]
        for index in indices:
            basic = index is None or index is ... or isinstance(index, _INDEX_TYPES)
            if not basic or isinstance(index, bool):
                raise Unsupported(f"{self!r} takes integers and slices; use gather_rows for arrays")
        left = self.ndim - sum(index is not None and index is not ... for index in indices)
        ellipses = [at for at, index in enumerate(indices) if index is ...]
        if left < 0 or len(ellipses) > 1:
            raise ShapeError(f"too many indices for shape {self.shape}")
        at = ellipses[0] if ellipses else len(indices)
        indices[at : at + 1] = [slice(None)] * left
        return indices


_INDEX_TYPES = slice, int, np.integer, Symbolic


def _integer(value: Any) -> Any:
    return value if isinstance(value, Symbolic) else operator.index(value)


def _taken(index: slice, size: int) -> tuple[int, int, int]:
    """The start, count and step of `range(size)[index]`, for sizes that may be symbolic."""
    try:
        start, stop = (None if end is None else _integer(end) for end in (index.start, index.stop))
        step = 1 if index.step is None else operator.index(index.step)
    except TypeError as error:
        raise InvalidArgument(f"{index} is no valid slice: {error}") from None
    if not step:
        raise InvalidArgument(f"{index} is no valid slice: its step is zero")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def place(end: int | None, default: int) -> int:
        if end is None:
            return default
        return max(end + size, low) if end < 0 else min(end, high)

    first, last = (low, high) if step > 0 else (high, low)
    start, stop = place(start, first), place(stop, last)
    span = stop - start if step > 0 else start - stop
    if span <= 0:
        return 0, 0, 1
    if abs(step) >= 1 << 31 and span <= abs(step):  # Times a stride, it might not fit 64 bits.
        return start, 1, 1
    return start, (span + abs(step) - 1) // abs(step), step


def _unpack(arguments: Sequence[Any]) -> Shape:
    """Accept both `f(2, 3)` and `f((2, 3))`."""
    if len(arguments) == 1 and isinstance(arguments[0], Sequence):
        arguments = arguments[0]
    return tuple(map(_integer, arguments))
