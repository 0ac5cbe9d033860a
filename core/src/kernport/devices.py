"""Where arrays live. The host is one device; a plugin with memory of its own adds another."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernport.dtypes import DType, as_dtype
from kernport.errors import InvalidArgument
from kernport.views import Shape, View, dense_strides

#: A NumPy array, a `DeviceArray` or a traced tensor: anything with a shape, a dtype and views.
Array: TypeAlias = Any

#: Every allocation starts on a multiple of this, a cache line.
ALIGNMENT = 64


class Device(ABC):
    """Memory that kernels work in. Backends that share a device share its arrays."""

    name: str

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """Return a handle on new memory, which is freed when the last reference to it goes."""

    @abstractmethod
    def write(self, memory: Any, offset: int, data: NDArray[np.uint8]) -> None:
        """Copy contiguous host bytes in, after all earlier work; `data` is then free for reuse."""

    @abstractmethod
    def read(self, memory: Any, offset: int, data: NDArray[np.uint8]) -> None:
        """Fill contiguous host bytes with what all earlier work has left there."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all work launched so far, and raise any error that it met."""

    def has_room(self, nbytes: int) -> bool:
        """Whether it could take on so much more now. One that cannot tell is used only by name."""
        return False

    def adopt(self, value: Any) -> Array | None:
        """Another library's array, by DLPack and without a copy, if it lives on this device."""
        return None

    def view(self, memory: Any, shape: Shape, dtype: DType, strides: Shape, offset: int) -> Array:
        """An array over allocated memory. Override it to hand out a subclass of `DeviceArray`."""
        return DeviceArray(memory, shape, dtype, strides, offset, self)

    def empty(self, shape: Shape, dtype: Any) -> Array:
        dtype = as_dtype(dtype)
        memory = self.allocate(math.prod(shape) * dtype.itemsize)
        return self.view(memory, shape, dtype, dense_strides(shape, dtype.itemsize), 0)

    def __repr__(self) -> str:
        return f"<device {self.name}>"


class Host(Device):
    """Ordinary memory, whose arrays are NumPy's."""

    name = "cpu"

    def allocate(self, nbytes: int) -> NDArray[np.uint8]:
        room = np.empty(nbytes + ALIGNMENT, np.uint8)
        start = -room.ctypes.data % ALIGNMENT
        return room[start : start + nbytes]

    def write(self, memory: Any, offset: int, data: NDArray[np.uint8]) -> None:
        memory[offset : offset + data.size] = data

    def read(self, memory: Any, offset: int, data: NDArray[np.uint8]) -> None:
        data[:] = memory[offset : offset + data.size]

    def view(self, memory: Any, shape: Shape, dtype: DType, strides: Shape, offset: int) -> Array:
        return np.ndarray(shape, dtype, memory, offset if math.prod(shape) else 0, strides)

    def empty(self, shape: Shape, dtype: Any) -> Array:
        return np.empty(shape, dtype)


HOST = Host()


@dataclass(frozen=True, eq=False, repr=False)
class DeviceArray(View):
    """An array in a device's memory. `np.asarray` copies it to the host."""

    device: Device

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise InvalidArgument(f"an array on {self.device.name} reaches the host only by a copy")
        data, _, array = self._read_extent()
        return np.asarray(array if data.size == array.nbytes else array.copy(), dtype)

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def upload(self, values: NDArray[Any]) -> None:
        """Overwrite the elements with host values, and leave any gaps between them as they are."""
        if self.contiguous:
            dense = np.ascontiguousarray(np.broadcast_to(values, self.shape), self.dtype)
            data, start = dense.reshape(-1).view(np.uint8), self.offset
        else:
            data, start, array = self._read_extent()
            array[...] = values
        self.device.write(self.storage, start, data)

    def _read_extent(self) -> tuple[NDArray[np.uint8], int, NDArray[Any]]:
        """The bytes from the lowest element to the highest, their offset, and the array in them."""
        reach = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        below = sum(min(0, distance) for distance in reach)
        data = np.empty(sum(map(abs, reach)) + self.dtype.itemsize if self.size else 0, np.uint8)
        if self.size:
            self.device.read(self.storage, self.offset + below, data)
        array = HOST.view(data, self.shape, self.dtype, self.strides, -below)
        return data, self.offset + below, array


def device_of(value: object) -> Device:
    return value.device if isinstance(value, DeviceArray) else HOST


def common_device(values: Any) -> Device:
    """Where a call on these values lives: on the one device among them, or else on the host."""
    found: Device = HOST
    for value in values:
        if isinstance(value, DeviceArray) and value.device is not found:
            if found is not HOST:
                raise InvalidArgument(f"arrays are on both {found.name} and {value.device.name}")
            found = value.device
    return found


def transfer(source: Array, destination: Array) -> None:
    """Copy between arrays of one shape, wherever each lives."""
    if isinstance(destination, DeviceArray):
        destination.upload(np.asarray(source))
    else:
        destination[...] = source


def move(array: Array, device: Device) -> Array:
    """The array itself if it is on the device, or else a copy that is."""
    if device_of(array) is device:
        return array
    moved = device.empty(array.shape, array.dtype)
    transfer(array, moved)
    return moved
