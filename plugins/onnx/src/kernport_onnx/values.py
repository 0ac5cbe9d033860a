"""What a name in a graph can stand for while it is traced.

A tensor is a NumPy array if it is constant, `Sizes` if it depends on shapes alone, and otherwise a
`Tensor`. A sequence is a list if its length is known, and otherwise a `TensorList`. An optional is
its element or None.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import kernport as kp
from kernport import ownership
from kernport.dtypes import DType
from kernport_graph import Size, as_tensor


class Sizes(NamedTuple):
    """A tensor of whole numbers of which some are symbolic, in an array of objects."""

    elements: NDArray[np.object_]
    dtype: DType

    @property
    def shape(self) -> tuple[int, ...]:
        return self.elements.shape

    def tolist(self) -> Any:
        return self.elements.tolist()


def from_elements(elements: Any, dtype: DType) -> Sizes | kp.Array:
    """`Sizes`, or else a constant. Booleans never stay symbolic, nor does what may wrap round."""
    elements = np.array(elements, object)
    if (dtype.kind == "f" or dtype in (np.int32, np.int64)) and Size in map(type, elements.flat):
        return Sizes(elements, dtype)
    numbers = np.array([*map(int, elements.flat)], np.int64)
    return frozen(numbers.reshape(elements.shape).astype(dtype))


def as_data(value: Any) -> Any:
    """The value as operations take it."""
    if isinstance(value, list):
        return [*map(as_data, value)]
    return as_tensor(value.elements, value.dtype) if isinstance(value, Sizes) else value


def frozen(value: Any) -> Any:
    """Make an array and its memory read-only, by which a graph knows a constant."""
    return ownership.frozen(value) if isinstance(value, np.ndarray) else value


@cache
def is_numeric(dtype: DType) -> bool:
    """Whether kernport computes on it: not text, complex numbers, or 8-bit floats and narrower."""
    return dtype.name == "bfloat16" or (dtype.kind in "biuf" and dtype.type.__module__ == "numpy")
