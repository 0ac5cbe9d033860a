"""Turns a call of a kernel into a launch, and runs it now or keeps it for replay."""

import math
import struct
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl

import kernport as kp
from kernport.dtypes import DType
from kernport.views import Shape, dense_strides
from kernport_gpu import compiler
from kernport_gpu.compiler import Parameter, Variant, like
from kernport_gpu.device import GpuArray, GpuDevice
from kernport_gpu.driver import Driver, Function, Graph, Launch
from kernport_gpu.memory import Memory

_WORD = (1 << 64) - 1
_SCRATCH_POINTERS = [0, 0]  # Triton appends two parameters, which these kernels leave unused.


class Strided(NamedTuple):
    """An array as a kernel receives it. Strides count elements, and are 0 on an axis of one."""

    start: Any
    strides: Any


class Library:
    """The kernels loaded on one GPU."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._loaded: dict[Variant, Function] = {}
        if not compiler.supports(driver.target):
            vendor = driver.vendor
            raise kp.Unsupported(f"this Triton lacks {vendor.name}: {vendor.compiler_advice}")

    def __getitem__(self, variant: Variant) -> Function:
        if (function := self._loaded.get(variant)) is None:
            driver = self._driver
            with compiler.lock, driver.vendor.compiling(driver.target, driver.version):
                binary = compiler.build(variant, driver.target, driver.shared_bytes)
            function = self._loaded.setdefault(variant, driver.load(binary))
        return function


class Queue:
    """Runs each launch as it comes."""

    def __init__(self, device: GpuDevice) -> None:
        self.device, self.driver = device, device.driver

    def launch(
        self,
        kernel: Any,
        programs: int,
        *arguments: Any,
        warps: int = 4,
        stages: int = 1,
        **constants: Any,
    ) -> None:
        """Arrays and numbers are passed at run time, also in tuples; the rest is compiled in."""
        values: list[int] = []
        parameters = (
            *(_describe(argument, values) for argument in arguments),
            *(_constant(constants[name]) for name in kernel.arg_names[len(arguments) :]),
        )
        function = self.device.library[Variant(kernel, parameters, warps, stages)]
        self.submit(Launch(function, int(programs), values + _SCRATCH_POINTERS, arguments))

    def submit(self, launch: Launch) -> None:
        self.driver.launch(launch)

    def scratch(self, shape: Shape, dtype: Any) -> GpuArray:
        """An array that lasts until the end of the operation."""
        array: GpuArray = self.device.empty(shape, dtype)
        return array


_capturing: ContextVar[Queue | None] = ContextVar("capturing", default=None)


def current_queue(device: GpuDevice) -> Queue:
    return _capturing.get() or Queue(device)


class Recording(Queue, kp.Recording):
    """Becomes a graph of the driver's at its second replay, since many never have one."""

    def __init__(self, device: GpuDevice) -> None:
        super().__init__(device)
        self._launches: list[Launch] = []
        self._graph: Graph | None = None
        self._replayed = False
        self._scratch: list[Memory] = []
        self._scratch_taken = 0

    def capture(self, operation: Callable[[], object]) -> None:
        token, self._scratch_taken = _capturing.set(self), 0
        try:
            operation()
        finally:
            _capturing.reset(token)

    def share(self, scratch: list[Any]) -> None:
        self._scratch = scratch

    def submit(self, launch: Launch) -> None:
        self._launches.append(launch)

    def scratch(self, shape: Shape, dtype: Any) -> GpuArray:
        """Operations run one after another, so all use the same few blocks."""
        dtype, turn = np.dtype(dtype), self._scratch_taken
        self._scratch_taken += 1
        nbytes = math.prod(shape) * dtype.itemsize
        if turn == len(self._scratch) or self._scratch[turn].nbytes < nbytes:
            self._scratch[turn : turn + 1] = [self.device.allocate(nbytes)]
        strides = dense_strides(shape, dtype.itemsize)
        return self.device.view(self._scratch[turn], shape, dtype, strides, 0)

    def replay(self) -> None:
        if self._replayed:
            self._graph = self._graph or self.driver.capture(self._launches)
            self.driver.replay(self._graph)
            return
        self._replayed = True
        for launch in self._launches:
            self.driver.launch(launch)


def _describe(argument: Any, values: list[int]) -> Any:
    """The argument's parameters. What a launch must pass for them is appended to `values`."""
    if isinstance(argument, GpuArray):
        values.append(start := argument.start)
        axes = zip(argument.shape, argument.strides, strict=True)
        steps = [0 if size == 1 else int(step) // argument.dtype.itemsize for size, step in axes]
        # A kernel knows of unit strides, which make vectors, and of those that broadcast.
        strides = (_constant(n) if n in (0, 1) else _integer(n, "i64", values) for n in steps)
        return Strided(Parameter(_pointer_to(argument.dtype), start % 16 == 0), tuple(strides))
    if isinstance(argument, tuple):
        return like(argument, [_describe(part, values) for part in argument])
    if isinstance(argument, tl.constexpr):
        return _constant(argument.value)
    if isinstance(argument, bool) or not isinstance(argument, int | float | np.integer):
        return _constant(argument)
    if isinstance(argument, float):
        with np.errstate(over="ignore"):
            values.append(struct.unpack("I", np.float32(argument).tobytes())[0])
        return Parameter("fp32")
    return _integer(int(argument), "i32", values)


def _integer(value: int, type: str, values: list[int]) -> Parameter:
    values.append(value & _WORD)
    return Parameter(type, value % 16 == 0)


def _constant(value: Any) -> Parameter:
    return Parameter("constexpr", False, value, repr(value))


@cache
def type_name(dtype: DType) -> str:
    """Triton's."""
    if dtype.kind == "b":
        return "int1"
    return "bf16" if dtype.name == "bfloat16" else dtype.name.replace("float", "fp")


@cache
def _pointer_to(dtype: DType) -> str:
    return "*" + type_name(dtype).replace("uint", "u").replace("int", "i")
