"""The GPU as core sees it: memory, and arrays in it."""

import os
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import kernport as kp
from kernport import exchange
from kernport.dtypes import DType
from kernport.views import Shape
from kernport_gpu.errors import FORKED, Absent, OutOfMemory
from kernport_gpu.memory import Memory, Pool
from kernport_gpu.vendor import Vendor

if TYPE_CHECKING:
    from kernport_gpu.driver import Driver
    from kernport_gpu.launching import Library

#: Kept free when asked for room: kernels, scratch, and what the pool's size classes add.
_HEADROOM, _SLACK = 256 << 20, 1.05


@dataclass(frozen=True, eq=False, repr=False)
class GpuArray(kp.DeviceArray):
    device: "GpuDevice"

    @property
    def start(self) -> int:
        return int(self.storage.address + self.offset)

    def may_share_memory(self, other: Any) -> bool:
        """By address, since memory that came from another library may have come twice."""
        if not isinstance(other, GpuArray):
            return False
        first, last = sorted((self.storage, other.storage), key=lambda memory: memory.address)
        return bool(last.address < first.address + first.nbytes)

    def __dlpack_device__(self) -> tuple[int, int]:
        if not (numbers := self.device.driver.vendor.exchange):
            raise BufferError(f"DLPack does not know {self.device.driver.vendor.name} devices")
        return numbers.device_type, 0

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: Any = None,
    ) -> Any:
        """The GPU finishes its work first, so the array is ready on any stream."""
        if dl_device == exchange.ON_HOST and copy is not False:
            return np.asarray(self).__dlpack__(max_version=max_version)
        if dl_device not in (None, where := self.__dlpack_device__()):
            raise BufferError(f"the array is on device {where}, and not on {dl_device}")
        array = self.copy() if copy else self
        if min(array.strides, default=0) < 0:
            raise BufferError("other libraries do not take negative strides; pass a copy")
        self.device.synchronize()
        owner = self.device.hold(array.storage, array.storage.address, array.storage.nbytes)
        return exchange.lend(array, owner, where, max_version)


class GpuDevice(kp.Device):
    """The first GPU of the first vendor that has one. Nothing is opened until it is asked for.

    `trial` runs before the first use, and says what is wrong if the GPU cannot be trusted.
    """

    name = "gpu"

    def __init__(self, vendors: Sequence[Vendor], trial: Callable[[], str | None]) -> None:
        self._vendors, self._lock = vendors, threading.RLock()
        self._trial: Callable[[], str | None] | None = trial
        self._failure: str | None = None
        self._opener: int | None = None  # The process that opened a driver, or is opening one.

    @property
    def reason(self) -> str | None:
        """Why there is no GPU to use, as far as is known without running anything."""
        if self._is_inherited:
            return FORKED
        with self._lock:
            return self._found if isinstance(self._found, str) else self._failure

    def tried(self) -> str | None:
        """The reason, once the trial has had its say."""
        if self._is_inherited:
            return FORKED
        with self._lock:
            if self._trial and not self.reason:
                trial, self._trial = self._trial, None  # The trial itself uses the device.
                try:
                    self._failure = trial()
                except BaseException:
                    self._trial = trial
                    raise
                if self._failure:
                    message = f"kernport will not use the GPU: {self._failure}"
                    warnings.warn(message, kp.PluginWarning, stacklevel=1)
            return self.reason

    @cached_property
    def driver(self) -> "Driver":
        if isinstance(self._found, str):
            raise kp.Unsupported(f"the GPU is unavailable: {self._found}")
        return self._found

    @cached_property
    def library(self) -> "Library":
        from kernport_gpu.launching import Library  # With it comes Triton.

        return Library(self.driver)

    @cached_property
    def fault(self) -> GpuArray:
        """Where a kernel that meets a bad index puts a flag, and the index."""
        return self.view(Memory(self._fault[1], 16), (2,), np.dtype(np.int64), (8,), 0)

    def has_room(self, nbytes: int) -> bool:
        try:
            if self.tried():
                return False
            return nbytes * _SLACK + _HEADROOM <= self.driver.free_bytes() + self._pool.idle_bytes
        except OutOfMemory:
            return False

    def allocate(self, nbytes: int) -> Memory:
        self._require()
        return self._pool.allocate(int(nbytes))

    def write(self, memory: Memory, offset: int, data: NDArray[np.uint8]) -> None:
        if data.size:
            self.driver.write(memory.address + offset, data)

    def read(self, memory: Memory, offset: int, data: NDArray[np.uint8]) -> None:
        self.driver.read(memory.address + offset, data)
        self._raise_any_fault()

    def synchronize(self) -> None:
        self.driver.run("CtxSynchronize")
        self._raise_any_fault()

    def view(
        self, memory: Any, shape: Shape, dtype: DType, strides: Shape, offset: int
    ) -> GpuArray:
        return GpuArray(memory, shape, dtype, strides, offset, self)

    def adopt(self, value: Any) -> GpuArray | None:
        numbers = None if self.reason else self.driver.vendor.exchange
        if not numbers or tuple(value.__dlpack_device__()) != (numbers.device_type, 0):
            return None
        self._require()
        phantom = exchange.borrow(value, stream=numbers.stream)
        low, high = np.lib.array_utils.byte_bounds(phantom)
        memory = self.hold(phantom, low, high - low)
        layout = phantom.shape, phantom.dtype, phantom.strides, phantom.ctypes.data - low
        return self.view(memory, *layout)

    def hold(self, owner: object, address: int, nbytes: int) -> Memory:
        """Memory shared with another library, whose streams the owner's allocator cannot see.

        So the owner is kept until the memory is dropped and the whole GPU has finished.
        """

        def let_go(_: object) -> None:
            self.driver.run("CtxSynchronize")

        self.driver.when_dropped(memory := Memory(address, nbytes), partial(let_go, owner))
        return memory

    def _require(self) -> None:
        if reason := self.tried():
            raise kp.Unsupported(f"the GPU is unavailable: {reason}")

    def _raise_any_fault(self) -> None:
        if (words := self._fault[0])[0]:
            words[0] = 0
            raise kp.OutOfRange(f"the GPU met the index or length {words[1]}, outside its array")

    @property
    def _is_inherited(self) -> bool:
        """Asked before the lock is taken, which a thread of the parent's may have held."""
        return self._opener not in (None, os.getpid())

    @cached_property
    def _fault(self) -> tuple[Any, int]:
        return self.driver.shared_words(2)

    @cached_property
    def _pool(self) -> Pool:
        return Pool(self.driver)

    @cached_property
    def _found(self) -> "Driver | str":
        self._opener = os.getpid()
        from kernport_gpu.driver import Driver  # With it comes cffi.

        absent, unfit = [], []
        for vendor in self._vendors:
            try:
                driver = Driver(vendor)
                if find_spec("triton"):
                    return driver
                unfit.append(f"{vendor.name}: Triton is missing: {vendor.compiler_advice}")
            except Absent:
                absent.append(f"for {vendor.name}, {vendor.driver_advice}")
            except kp.KernportError as error:
                unfit.append(f"{vendor.name}: {error}")
        self._opener = None
        return "; ".join(unfit) or f"there is no GPU driver: {'; '.join(absent)}"
