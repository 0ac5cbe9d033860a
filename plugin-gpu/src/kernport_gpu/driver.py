"""One binding of the driver API that every vendor offers, for the first GPU that it shows.

All work goes to the default stream, in order with what other libraries put there.
"""

import ctypes
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from cffi import FFI

from kernport import Unsupported
from kernport_gpu.errors import FORKED, Absent, DriverError, OutOfMemory
from kernport_gpu.vendor import Vendor

ffi: Any = FFI()

#: Each returns an int, which is 0 for success. A uint64_t is an address, or the driver's handle.
FUNCTIONS = {
    "Init": "unsigned",
    "DriverGetVersion": "int *",
    "GetErrorString": "int, const char **",
    "DeviceGetCount": "int *",
    "DeviceGet": "int *, int",
    "DeviceGetName": "char *, int, int",
    "DeviceGetAttribute": "int *, int, int",
    "DevicePrimaryCtxRetain": "uint64_t *, int",
    "CtxGetCurrent": "uint64_t *",
    "CtxSetCurrent": "uint64_t",
    "CtxSynchronize": "void",
    "MemGetInfo": "size_t *, size_t *",
    "MemAlloc": "uint64_t *, size_t",
    "MemFree": "uint64_t",
    "MemHostAlloc": "uint64_t *, size_t, unsigned",
    "MemHostGetDevicePointer": "uint64_t *, uint64_t, unsigned",
    "MemcpyHtoD": "uint64_t, const void *, size_t",
    "MemcpyDtoH": "void *, uint64_t, size_t",
    "ModuleLoadData": "uint64_t *, const void *",
    "ModuleGetFunction": "uint64_t *, uint64_t, const char *",
    "FuncSetAttribute": "uint64_t, int, int",
    "LaunchKernel": f"uint64_t, {'unsigned, ' * 7}uint64_t, void **, void **",
    "StreamCreate": "uint64_t *, unsigned",
    "StreamBeginCapture": "uint64_t, int",
    "StreamEndCapture": "uint64_t, uint64_t *",
    "GraphInstantiateWithFlags": "uint64_t *, uint64_t, unsigned long long",
    "GraphLaunch": "uint64_t, uint64_t",
    "GraphDestroy": "uint64_t",
    "GraphExecDestroy": "uint64_t",
}

# The vendors agree on these.
OUT_OF_MEMORY = 2
HOST_MAPPED = 2
STREAM_NON_BLOCKING = 1
CAPTURE_RELAXED = 2
MAX_DYNAMIC_SHARED = 8
DEFAULT_STREAM = 0

_SHARED_UNASKED = 48 << 10


class Binary(NamedTuple):
    name: str
    image: bytes
    threads: int
    shared_bytes: int


class Function(NamedTuple):
    handle: int
    binary: Binary


class Launch:
    """A kernel with its arguments. It keeps alive whatever owns the memory that they point to."""

    def __init__(
        self, function: Function, programs: int, values: Sequence[int], owners: object
    ) -> None:
        """Each value is an argument's bits. The driver reads as many as the argument has."""
        self._slots, self._owners = ffi.new("uint64_t[]", values), owners
        self.parameters = ffi.new("void *[]", [self._slots + at for at in range(len(values))])
        threads, shared_bytes = function.binary.threads, function.binary.shared_bytes
        self.geometry = function.handle, programs, 1, 1, threads, 1, 1, shared_bytes


class Graph:
    """Launches that the driver runs as one."""

    def __init__(self, driver: "Driver", handle: int) -> None:
        self.handle = handle
        driver.when_dropped(self, lambda: driver.run("GraphExecDestroy", handle))


class Driver:
    """Raises `Unsupported` or `DriverError`, with the reason, where there is no GPU to use."""

    def __init__(self, vendor: Vendor) -> None:
        self.vendor, self._functions = vendor, _bind(vendor)
        self._lock, self._process = threading.RLock(), os.getpid()
        self._capturing = False
        self._cleanups: deque[Callable[[], object]] = deque()

        self.call("Init", 0)
        if not self._ask("DeviceGetCount"):
            raise Unsupported("the driver finds no GPU")
        self.version, self.device = self._ask("DriverGetVersion"), self._ask("DeviceGet", 0)
        name = self.ask_bytes("DeviceGetName", 256, 256, self.device)
        self.name = name.partition(b"\0")[0].decode(errors="replace")
        self.processors, self.shared_bytes, self.warp, major, minor = (
            self._ask("DeviceGetAttribute", each, self.device) for each in vendor.attributes
        )
        self.capability = 10 * major + minor
        self.target = vendor.target(self)

    def call(self, function: str, *arguments: Any) -> None:
        if code := self._functions[function](*arguments):
            text = ffi.new("const char **")
            known = not self._functions["GetErrorString"](code, text) and text[0]
            cause = ffi.string(text[0]).decode(errors="replace") if known else "unknown error"
            if self.vendor.forgets_error:
                self._functions[self.vendor.forgets_error]()
            error = OutOfMemory if code == OUT_OF_MEMORY else DriverError
            raise error(f"{self.vendor.symbol(function)} failed: {cause} ({code})")

    def ask_bytes(self, function: str, nbytes: int, *arguments: Any) -> bytes:
        """Call a function whose first parameter is a buffer to fill."""
        self.call(function, answer := ffi.new("char[]", nbytes), *arguments)
        return bytes(ffi.buffer(answer))

    def run(self, function: str, *arguments: Any) -> None:
        """Call a function in the device's context, and leave the thread's own as it was.

        Pushing and popping would not do: not every driver's pop restores the earlier device.
        """
        if os.getpid() != self._process:
            raise Unsupported(FORKED)
        with self._lock:
            self.call("CtxGetCurrent", own := ffi.new("uint64_t *"))
            try:
                self.call("CtxSetCurrent", self._context)
                self.call(function, *arguments)
            finally:
                self.call("CtxSetCurrent", own[0])

    def make(self, function: str, *arguments: Any) -> int:
        """Run a function whose first parameter receives a handle."""
        self.run(function, result := ffi.new("uint64_t *"), *arguments)
        return int(result[0])

    def free_bytes(self) -> int:
        self.run("MemGetInfo", free := ffi.new("size_t *"), ffi.new("size_t *"))
        return int(free[0])

    def write(self, address: int, data: Any) -> None:
        self.run("MemcpyHtoD", address, ffi.from_buffer(data), data.nbytes)

    def read(self, address: int, data: Any) -> None:
        self.run("MemcpyDtoH", ffi.from_buffer(data), address, data.nbytes)

    def shared_words(self, count: int) -> tuple[Any, int]:
        """Zeros in host memory that kernels can write to, and the address that they use."""
        host = self.make("MemHostAlloc", 8 * count, HOST_MAPPED)
        words = ffi.cast("int64_t *", host)
        words[0:count] = [0] * count
        return words, self.make("MemHostGetDevicePointer", host, 0)

    def load(self, binary: Binary) -> Function:
        module = self.make("ModuleLoadData", ffi.from_buffer(binary.image))
        handle = self.make("ModuleGetFunction", module, binary.name.encode())
        if self.vendor.asks_for_shared and binary.shared_bytes > _SHARED_UNASKED:
            self.run("FuncSetAttribute", handle, MAX_DYNAMIC_SHARED, binary.shared_bytes)
        return Function(handle, binary)

    def launch(self, launch: Launch, stream: int = DEFAULT_STREAM) -> None:
        self.run("LaunchKernel", *launch.geometry, stream, launch.parameters, ffi.NULL)

    def capture(self, launches: Iterable[Launch]) -> Graph:
        with self._lock:
            stream, graph = self._capture_stream, ffi.new("uint64_t *")
            try:
                self._capturing = True
                self.run("StreamBeginCapture", stream, CAPTURE_RELAXED)
                try:
                    for launch in launches:
                        self.launch(launch, stream)
                finally:
                    self.run("StreamEndCapture", stream, graph)
                return Graph(self, self.make("GraphInstantiateWithFlags", graph[0], 0))
            finally:
                self._capturing = False
                if graph[0]:
                    self.run("GraphDestroy", graph[0])
                self._clean_up()

    def replay(self, graph: Graph) -> None:
        self.run("GraphLaunch", graph.handle, DEFAULT_STREAM)

    def when_dropped(self, owner: object, cleanup: Callable[[], object]) -> None:
        """The collector may strike during a capture, which the cleanup would then spoil."""
        weakref.finalize(owner, self._clean_up, cleanup).atexit = False

    def _clean_up(self, *cleanups: Callable[[], object]) -> None:
        if os.getpid() == self._process:
            with self._lock:
                self._cleanups += cleanups
                while self._cleanups and not self._capturing:
                    self._cleanups.popleft()()

    def _ask(self, function: str, *arguments: Any) -> int:
        self.call(function, answer := ffi.new("int *"), *arguments)
        return int(answer[0])

    @cached_property
    def _context(self) -> int:
        """The one that other libraries use too. It takes device memory, so it is made late."""
        self.call("DevicePrimaryCtxRetain", context := ffi.new("uint64_t *"), self.device)
        return int(context[0])

    @cached_property
    def _capture_stream(self) -> int:
        """The default stream cannot be captured. Nothing ever runs on this one."""
        return self.make("StreamCreate", STREAM_NON_BLOCKING)


def _bind(vendor: Vendor) -> dict[str, Any]:
    library, functions = _open(vendor), {}
    for name, parameters in {**FUNCTIONS, **vendor.own_functions}.items():
        try:
            address = ctypes.cast(library[vendor.symbol(name)], ctypes.c_void_p).value
        except AttributeError:
            lack = f"the driver is too old to have {vendor.symbol(name)}"
            raise Unsupported(f"{lack}: {vendor.driver_advice}") from None
        functions[name] = ffi.cast(f"int (*)({parameters})", address)
    return functions


def _open(vendor: Vendor) -> ctypes.CDLL:
    """Through ctypes, because cffi follows a miss with a slow search that runs a compiler."""
    failures = []
    for name in vendor.libraries:
        try:
            return ctypes.CDLL(name)
        except OSError as error:
            if Path(name).is_absolute() and os.access(name, os.F_OK):
                failures.append(f"{name} does not load: {error}")
    raise Unsupported(failures[0]) if failures else Absent(f"no driver: {vendor.driver_advice}")
