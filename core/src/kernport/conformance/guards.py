"""Arrays set among guard bytes, which show any write outside them and spoil any read."""

import math
from typing import Literal, TypeAlias

import numpy as np

from kernport.devices import ALIGNMENT, HOST, Array, Device, transfer
from kernport.dtypes import DType
from kernport.views import Shape, dense_strides

Layout: TypeAlias = Literal[
    "dense",
    "shifted",  # Dense, but aligned to no more than one element.
    "gaps",  # Skips rows and columns.
    "rows",  # Skips only rows.
    "flipped",  # Runs every axis backwards.
    "transposed",
    "swapped",  # Has the two axes before the last in the other order.
    "broadcast",  # Has a stride of 0 on its first axis that is longer than 1.
]

_MARGIN = 512
_GUARD = 0xFF  # NaN in every floating-point type.


class Guarded:
    """An array on a device, with a copy on the host of what all its memory should hold.

    Each `place` gives another offset, so that no array's will do for another's.
    """

    def __init__(
        self, device: Device, shape: Shape, dtype: DType, layout: Layout, place: int
    ) -> None:
        self._device = device
        strides, start, nbytes = _lay_out(shape, dtype.itemsize, layout)
        before = _MARGIN + place * ALIGNMENT + dtype.itemsize * (layout != "dense")
        self._layout = shape, dtype, strides, before + start
        self._expected = np.full(before + nbytes + _MARGIN, _GUARD, np.uint8)
        self._memory = device.allocate(self._expected.size)
        self.array = device.view(self._memory, *self._layout)

    def fill(self, values: Array) -> Array:
        """Gives what the array then holds, which is less than the values if it is broadcast."""
        transfer(values, held := HOST.view(self._expected, *self._layout))
        self._device.write(self._memory, 0, self._expected)
        return held.copy()

    def untouched(self, except_elements: bool = False) -> bool:
        found = np.empty_like(self._expected)
        self._device.read(self._memory, 0, found)
        if except_elements:
            transfer(HOST.view(self._expected, *self._layout), HOST.view(found, *self._layout))
        return found.tobytes() == self._expected.tobytes()


def _lay_out(shape: Shape, itemsize: int, layout: Layout) -> tuple[Shape, int, int]:
    """The strides, the offset of the first element, and the bytes that it all takes."""
    nbytes, strides = math.prod(shape) * itemsize, dense_strides(shape, itemsize)
    match layout:
        case "dense" | "shifted":
            return strides, 0, nbytes
        case "flipped":
            return tuple(-each for each in strides), nbytes - itemsize, nbytes
        case "transposed":
            return dense_strides(shape[::-1], itemsize)[::-1], 0, nbytes
        case "swapped":
            return _swap(dense_strides(_swap(shape), itemsize)), 0, nbytes
        case "broadcast":
            pairs = zip(shape, strides, strict=True)
            return tuple(0 if size * step == nbytes else step for size, step in pairs), 0, nbytes
    padded, step = tuple(size + 3 for size in shape), itemsize * (2 if layout == "gaps" else 1)
    return dense_strides(padded, step), 0, math.prod(padded) * step


def _swap(axes: Shape) -> Shape:
    return *axes[:-3], *axes[-3:-1][::-1], *axes[-1:]
