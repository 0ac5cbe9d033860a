"""The table that each file in `vendors` fills in."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, ClassVar, NamedTuple

if TYPE_CHECKING:
    from kernport_gpu.driver import Driver


class Target(NamedTuple):
    """What Triton compiles for."""

    backend: str
    architecture: int | str
    warp: int


class Attributes(NamedTuple):
    """The numbers by which `DeviceGetAttribute` is asked."""

    processors: int
    shared_bytes: int
    warp: int
    major: int
    minor: int


class Exchange(NamedTuple):
    """DLPack's numbers for this kind of device and for its default stream."""

    device_type: int
    stream: int


class Vendor(ABC):
    name: ClassVar[str]
    #: A symbol is the prefix and then the binding's name of the function, or what replaces that.
    prefix: ClassVar[str]
    renamed: ClassVar[Mapping[str, str]]
    #: Functions to bind beyond the common ones, with their parameters.
    own_functions: ClassVar[Mapping[str, str]] = {}
    #: The one that clears the thread's last error, which another library would take for its own.
    forgets_error: ClassVar[str | None] = None
    attributes: ClassVar[Attributes]
    #: Whether a kernel must ask for its shared memory before it is launched.
    asks_for_shared: ClassVar[bool]
    exchange: ClassVar[Exchange | None]
    #: What to install for a driver, and for a Triton that compiles for it.
    driver_advice: ClassVar[str]
    compiler_advice: ClassVar[str] = "pip install triton"

    @property
    @abstractmethod
    def libraries(self) -> tuple[str, ...]:
        """The driver's files, by name or path, in the order in which they are tried."""

    def symbol(self, function: str) -> str:
        return self.prefix + self.renamed.get(function, function)

    @abstractmethod
    def target(self, driver: "Driver") -> Target:
        """Raises `Unsupported` if the device or the driver is too old."""

    def compiling(self, target: Target, driver_version: int) -> AbstractContextManager[object]:
        """Set Triton up to make binaries that this driver can load."""
        return nullcontext()


_REVISED = """MemGetInfo MemAlloc MemFree MemHostGetDevicePointer MemcpyHtoD MemcpyDtoH
    StreamBeginCapture"""
#: For drivers that give the current form of a function a numbered symbol.
SECOND_VERSIONS = {name: f"{name}_v2" for name in _REVISED.split()}
