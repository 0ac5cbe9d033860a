"""Turns tensors into arrays, once sizes have values and buffers have places."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

import kernport as kp
from kernport.arguments import is_aligned, is_dense
from kernport.calls import ARRAY_TYPES
from kernport.devices import device_of, move, transfer
from kernport.ownership import is_frozen
from kernport_graph.graph import Buffer, Tensor
from kernport_graph.sizes import Scope, Size, Symbol, Values, symbols

#: A device's memory, and an offset in it.
Home: TypeAlias = tuple[Any, int]


class Constants:
    """Captured arrays, moved to the device once, and again whenever they are seen to have changed.

    Those that a graph writes to stay put.
    """

    def __init__(self, device: kp.Device, changing: Sequence[kp.Array]) -> None:
        self.device = device
        self._changing = [array for array in changing if isinstance(array, np.ndarray)]
        self._moved: dict[int, kp.Array] = {}
        #: Each array that can change, with the contents that its copy has.
        self._followed: list[tuple[np.ndarray, bytes]] = []

    def refresh(self) -> None:
        for at, (array, contents) in enumerate(self._followed):
            if (latest := array.tobytes()) != contents:
                transfer(array, self._moved[id(array)])
                self._followed[at] = array, latest

    def __call__(self, array: kp.Array) -> kp.Array:
        if device_of(array) is self.device and is_aligned(array):
            return array
        if any(np.may_share_memory(array, target) for target in self._changing):
            return array
        if id(array) not in self._moved:
            self._moved[id(array)] = move(array if is_aligned(array) else array.copy(), self.device)
            if isinstance(array, np.ndarray) and not is_frozen(array):
                self._followed.append((array, array.tobytes()))
        return self._moved[id(array)]


class Binder:
    def __init__(self, constants: Constants, sizes: Values, homes: Mapping[Buffer, Home]) -> None:
        self._constants, self._sizes, self._homes = constants, sizes, homes
        #: Homes that come before those: of derived buffers, and of lent ones.
        self._own: dict[Buffer, Home] = {}

    def lending(self, arrays: Mapping[Buffer, kp.Array]) -> "Binder":
        """The same, with some more buffers in dense arrays."""
        binder = Binder(self._constants, self._sizes, self._homes)
        binder._own = self._own | {key: home_of(x) for key, x in arrays.items()}
        return binder

    def nbytes(self, buffer: Buffer) -> int:
        return int(self._sizes.of(buffer.nbytes))

    def start(self, buffer: Buffer) -> kp.Array | None:
        """An array that begins where a buffer on the host does, if it has a home."""
        memory, offset = self._homes.get(buffer, (None, 0))
        return memory[offset:] if offset else memory

    def call(self, call: kp.Call) -> kp.Call:
        arguments, out = tuple(map(self.value, call.arguments)), self.value(call.out)
        shape = self._sizes.all(call.shape)
        return kp.Call(call.operation, arguments, shape, call.dtype, out, call.label)

    def value(self, value: Any) -> Any:
        if type(value) is Tensor:
            buffer = value.storage
            home = self._own.get(buffer) or self._homes.get(buffer) or self._derive(value)
            return view(value, self._sizes, self._constants.device, home)
        return self._constants(value) if isinstance(value, ARRAY_TYPES) else self._sizes.of(value)

    def _derive(self, tensor: Tensor) -> Home:
        array = move(contents(tensor, self._sizes), self._constants.device)
        return self._own.setdefault(tensor.storage, home_of(array))


def view(tensor: Tensor, sizes: Values, device: kp.Device, home: Home) -> kp.Array:
    shape, strides = sizes.all(tensor.shape), sizes.all(tensor.strides)
    return device.view(home[0], shape, tensor.dtype, strides, home[1] + sizes.of(tensor.offset))


def contents(tensor: Tensor, sizes: Values) -> kp.Array:
    """All that is in the buffer of a tensor that has a source."""
    assert tensor.storage.source
    function, arguments = tensor.storage.source
    array = np.asarray(function(*sizes.all(arguments)), tensor.dtype, order="C")
    if array.nbytes != sizes.of(tensor.storage.nbytes):
        raise kp.ShapeError(f"from_sizes was promised another shape than {array.shape}")
    return array


def home_of(array: kp.Array) -> Home:
    """Where a dense array starts."""
    if isinstance(array, kp.DeviceArray):
        return array.storage, array.offset
    return array, 0


def dense(array: kp.Array) -> kp.Array:
    return array if is_dense(array) else array.copy()


def symbols_of(*values: Any) -> set[Symbol]:
    """The axes on which the layouts of these tensors, and these sizes, depend."""

    def parts(value: Any) -> Iterator[Any]:
        yield value
        if type(value) is Tensor:
            yield from (*value.shape, *value.strides, value.offset, value.storage.nbytes)
            yield from value.storage.source.sizes if value.storage.source else ()

    return symbols(part for value in values for part in parts(value))


def match(tensors: Sequence[Tensor], arrays: Sequence[Any], scope: Scope, sizes: Values) -> bool:
    """Read the values of a scope's symbols off some arrays, and say if its guards hold."""
    if len(tensors) != len(arrays):
        return False
    for tensor, array in zip(tensors, arrays, strict=True):
        if array.dtype != tensor.dtype or array.ndim != len(tensor.shape):
            return False
        for size, found in zip(tensor.shape, array.shape, strict=True):
            if isinstance(size, Size):
                if (symbol := scope.axes.get(size.terms)) is not None:
                    sizes.setdefault(symbol, found)
                size = sizes[size.terms]
            if size != found:
                return False
    return scope.admits(sizes)
