"""Tensors that depend on sizes alone. They are worked out once for each size, and not in a run."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import kernport as kp
from kernport.ownership import is_frozen
from kernport.views import View
from kernport_graph.graph import Source, Tensor
from kernport_graph.sizes import Size, example
from kernport_graph.tracing import current_tracer


def from_sizes(function: Callable[..., Any], *sizes: Any, shape: Sequence[Any], dtype: Any) -> Any:
    """`function(*sizes)` as a read-only array of this shape. The function gets plain integers."""
    if any(type(size) is Size for size in sizes):
        return Tensor.new(tuple(shape), np.dtype(dtype), Source(function, sizes))
    array = np.array(function(*sizes), dtype)
    array.flags.writeable = False
    return array


def as_tensor(values: Any, dtype: Any = None) -> Any:
    """An array, or numbers and sizes in nested lists, as something that sizes can slice.

    Outside a trace that is an array. Inside one, NumPy's own arrays would need the sizes' values.
    """
    if isinstance(values, View):
        return values if dtype is None or values.dtype == dtype else values.astype(dtype)
    array = np.array(values, object) if _holds_sizes(values) else np.asarray(values)
    if array.dtype == object:
        dtype = dtype or np.array([*map(example, array.flat)]).dtype
        return from_sizes(
            lambda *flat: np.reshape(flat, array.shape), *array.flat, shape=array.shape, dtype=dtype
        )
    if (tracer := current_tracer()) is None:
        return np.asarray(array, dtype)
    if isinstance(values, np.ndarray) and not is_frozen(array):
        copy = kp.cast(array, dtype or array.dtype)  # It may change, so each run reads it anew.
        if tracer.arrays and copy.dtype == array.dtype:
            tracer.arrays.copied(array, copy)
        return copy
    constant = np.asarray(array, dtype, order="C")
    return Tensor.new(array.shape, constant.dtype, Source(lambda: constant, ()))


def _holds_sizes(values: Any) -> bool:
    is_nested = isinstance(values, list | tuple)
    return any(map(_holds_sizes, values)) if is_nested else type(values) is Size


def arange(start: Any, stop: Any = None, step: int = 1, dtype: Any = np.int64) -> Any:
    """`np.arange` of integers, whose ends may be sizes."""
    start, stop = (0, start) if stop is None else (start, stop)
    count = max(-((start - stop) // step), 0)
    return from_sizes(np.arange, start, stop, step, shape=[count], dtype=dtype)


def broadcast_to(x: Any, shape: Sequence[Any]) -> Any:
    """`np.broadcast_to`, a view, for a shape that may hold sizes."""
    if any(type(size) is Size for size in shape):
        x = as_tensor(x)
    return x.broadcast_to(shape) if isinstance(x, View) else np.broadcast_to(x, shape)
