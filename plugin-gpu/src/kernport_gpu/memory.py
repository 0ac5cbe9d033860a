"""A pool of device memory. The driver's own allocator is slow, and waits for the GPU to free."""

import gc
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from kernport_gpu.errors import OutOfMemory

if TYPE_CHECKING:
    from kernport_gpu.driver import Driver

#: Beyond this, freed memory goes back to the driver, where other libraries can have it.
MOST_IDLE = 1 << 30

_SMALLEST = 512


@dataclass(eq=False)
class Memory:
    address: int
    nbytes: int


def size_class(nbytes: int) -> int:
    """The next of 32 sizes in each doubling, so that a block can serve a similar request."""
    step = max(_SMALLEST, 1 << max(0, nbytes.bit_length() - 6))
    return max(1, -(-nbytes // step)) * step


class Pool:
    """A block is reused as soon as it is dropped, since all work runs in one stream, in order."""

    def __init__(self, driver: "Driver") -> None:
        self._driver = driver
        self._idle: defaultdict[int, list[int]] = defaultdict(list)

    @property
    def idle_bytes(self) -> int:
        return sum(size * len(blocks) for size, blocks in list(self._idle.items()))

    def allocate(self, nbytes: int) -> Memory:
        size = size_class(nbytes)
        try:
            address = self._idle[size].pop()
        except IndexError:
            address = self._from_driver(size)
        memory = Memory(address, nbytes)
        self._driver.when_dropped(memory, partial(self._take_back, address, size))
        return memory

    def _take_back(self, address: int, size: int) -> None:
        self._idle[size].append(address)
        if self.idle_bytes > MOST_IDLE:
            self._empty()

    def _empty(self) -> None:
        self._driver.run("CtxSynchronize")
        idle, self._idle = self._idle, defaultdict(list)
        for blocks in list(idle.values()):
            with suppress(IndexError):  # Another thread may take the last.
                while True:
                    self._driver.run("MemFree", blocks.pop())

    def _from_driver(self, size: int) -> int:
        if size < 1 << 63:
            with suppress(OutOfMemory):
                return self._driver.make("MemAlloc", size)
            gc.collect()
            self._empty()
            with suppress(OutOfMemory):
                return self._driver.make("MemAlloc", size)
        raise OutOfMemory(
            f"{self._driver.name} is out of memory: {size / 2**20:,.1f} MiB were asked for, "
            f"and {self._driver.free_bytes() / 2**20:,.1f} MiB are free"
        )
