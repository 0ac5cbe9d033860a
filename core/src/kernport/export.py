"""A recording as object code, to be replayed where there is no Python.

Each function of the code is `int64_t f(const int64_t *words, int64_t start, int64_t stop)`. It runs
the tasks from `start` to `stop`, and returns zero unless an index in the data is out of range.
"""

import ctypes
from abc import ABC, abstractmethod
from bisect import bisect, insort
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from kernport.calls import Call
from kernport.devices import ALIGNMENT, HOST, Array
from kernport.errors import Unsupported
from kernport.plugins import backends
from kernport.routing import current_route

HOST_TARGET = "host"


class Region(Enum):
    """The memory of an exported program. Each region must start on a multiple of `ALIGNMENT`."""

    WEIGHTS = auto()
    ARENA = auto()
    SCRATCH = auto()


class Address(NamedTuple):
    region: Region
    offset: int


class Launch(NamedTuple):
    #: A C identifier, less the prefix that it has in the object code.
    function: str
    tasks: int
    words: list[int | Address]


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


class Memory:
    """Tells where arrays lie in the exported program. Any outside the arena joins the weights."""

    def __init__(self, arena: Sequence[Array]) -> None:
        """The arena comes as dense blocks."""
        self.sizes = dict.fromkeys(Region, 0)
        self._arena = arena
        #: The bounds of each constant, in order, and its offset among the weights.
        self._extents: list[tuple[int, int, int]] = []
        self._kept: list[Array] = []

    def locate(self, array: Array, temporaries: Sequence[Array] = ()) -> Address:
        """`temporaries` are the blocks that fill the scratch region for the time being."""
        if not array.size:
            return Address(Region.ARENA, 0)
        for region, blocks in (Region.ARENA, self._arena), (Region.SCRATCH, temporaries):
            end = 0
            for block in blocks:
                start, end = end, end + _aligned(block.nbytes)
                if np.may_share_memory(array, block):
                    self.sizes[region] = max(self.sizes[region], end)
                    return Address(region, start + array.ctypes.data - block.ctypes.data)
        return Address(Region.WEIGHTS, self._place(array))

    def _place(self, constant: Array) -> int:
        """Only the bytes from its lowest element to its highest are taken."""
        low, high = byte_bounds(constant)
        at = bisect(self._extents, (low + 1,))
        if at and high <= self._extents[at - 1][1]:
            low, _, offset = self._extents[at - 1]
        else:
            insort(self._extents, (low, high, offset := self.sizes[Region.WEIGHTS]))
            self.sizes[Region.WEIGHTS] += _aligned(high - low)
            self._kept.append(constant)
        return int(offset + constant.ctypes.data - low)

    def weights(self) -> NDArray[np.uint8]:
        image = np.zeros(self.sizes[Region.WEIGHTS], np.uint8)
        for low, high, offset in self._extents:
            ctypes.memmove(image.ctypes.data + offset, low, high - low)
        return image


class Exporter(ABC):
    """What a backend fills in: it records calls for a machine that need not be this one."""

    #: The target's name, and the platform of its object code as compilers write it.
    name: str
    triple: str
    #: C that defines `static int processor_fits(void)`: whether the code can run where it is.
    check: str

    @abstractmethod
    def launches(self, call: Call, memory: Memory) -> list[Launch]:
        """What performs a call. If nothing can, raise `Unsupported` with the reason."""

    @abstractmethod
    def object_code(self, prefix: str) -> bytes:
        """One object file with every function launched, each with the prefix before its name."""


@dataclass(frozen=True)
class Export:
    #: In order, each with the label of its call.
    launches: list[tuple[str, Launch]]
    #: Where each lies, dense, before the launches or after them.
    inputs: list[Address]
    outputs: list[Address]
    sizes: dict[Region, int]
    weights: NDArray[np.uint8]
    code: bytes


def targets() -> list[str]:
    """Those of every installed backend, whether or not it can run here."""
    return [HOST_TARGET, *(name for backend in backends() for name in backend.targets)]


def exporter_for(target: str = HOST_TARGET) -> Exporter:
    """A new exporter. That of the host comes from the best backend in use that has one."""
    if target == HOST_TARGET:
        offers = (backend.exporter(None) for backend in current_route().backends)
        lack = "no backend in use can export its kernels"
    else:
        offers = (backend.exporter(target) for backend in backends() if target in backend.targets)
        lack = (
            f"unknown target {target!r}; choose from {', '.join(targets())}, "
            "or install the plugin for that processor"
        )
    if found := next(filter(None, offers), None):
        return found
    raise Unsupported(lack)


def export(
    exporter: Exporter,
    prefix: str,
    calls: Iterable[Call],
    arena: NDArray[np.uint8],
    inputs: Sequence[Array],
    outputs: Sequence[Array],
) -> Export:
    """Record the calls. Their results and the dense inputs are all in the arena."""
    dense = [x if x.flags.c_contiguous else HOST.empty(x.shape, x.dtype) for x in outputs]
    copies = [
        Call("copy", (x,), x.shape, x.dtype, out, "an output")
        for x, out in zip(outputs, dense, strict=True)
        if out is not x
    ]
    memory = Memory([arena, *(call.out for call in copies)])
    launches = [
        (call.label or call.operation, launch)
        for call in [*calls, *copies]
        if 0 not in call.shape
        for launch in _launches(exporter, call, memory)
    ]
    sources, results = ([*map(memory.locate, arrays)] for arrays in (inputs, dense))
    code = exporter.object_code(prefix)
    return Export(launches, sources, results, memory.sizes, memory.weights(), code)


def _launches(exporter: Exporter, call: Call, memory: Memory) -> list[Launch]:
    try:
        launches = exporter.launches(call, memory)
        if memory.locate(call.out).region is not Region.ARENA:
            raise Unsupported("it writes to an array outside the graph")
    except Unsupported as reason:
        raise Unsupported(f"{call.label or 'the graph'} cannot be exported: {reason}") from None
    return launches
