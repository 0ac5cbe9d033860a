"""Arrays set among guard bytes, which show any write outside them and spoil any read."""

import math

import numpy as np

from kernport.devices import HOST, Array, Device, transfer
from kernport.dtypes import DType
from kernport.views import Shape, dense_strides

_MARGIN = 512
_GUARD = 0xFF  # NaN in every floating-point type.


class Guarded:
    """An array on a device, with a copy on the host of what all its memory should hold."""

    def __init__(self, device: Device, shape: Shape, dtype: DType, layout: str) -> None:
        self._device = device
        strides, start, nbytes = _lay_out(shape, dtype.itemsize, layout)
        self._layout = shape, dtype, strides, _MARGIN + start
        self._expected = np.full(nbytes + 2 * _MARGIN, _GUARD, np.uint8)
        self._memory = device.allocate(self._expected.size)
        self.array = device.view(self._memory, *self._layout)
        device.write(self._memory, 0, self._expected)

    def fill(self, values: Array) -> None:
        transfer(values, HOST.view(self._expected, *self._layout))
        self._device.write(self._memory, 0, self._expected)

    def untouched(self, except_elements: bool = False) -> bool:
        found = np.empty_like(self._expected)
        self._device.read(self._memory, 0, found)
        if except_elements:
            transfer(HOST.view(self._expected, *self._layout), HOST.view(found, *self._layout))
        return bool((found == self._expected).all())


def _lay_out(shape: Shape, itemsize: int, layout: str) -> tuple[Shape, int, int]:
    """The strides, the offset of the first element, and the bytes that it all takes."""
    nbytes = math.prod(shape) * itemsize
    if layout == "transposed":
        return dense_strides(shape[::-1], itemsize)[::-1], 0, nbytes
    if layout == "flipped":
        return tuple(-each for each in dense_strides(shape, itemsize)), nbytes - itemsize, nbytes
    if layout == "dense":
        return dense_strides(shape, itemsize), 0, nbytes
    padded, step = tuple(size + 3 for size in shape), itemsize * (2 if layout == "gaps" else 1)
    return dense_strides(padded, step), 0, math.prod(padded) * step
