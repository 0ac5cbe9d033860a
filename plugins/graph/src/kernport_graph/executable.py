"""A graph bound to memory and recorded, ready to replay."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

import kernport as kp
from kernport.arguments import check_writable, is_dense, overlap
from kernport.calls import ARRAY_TYPES
from kernport.devices import common_device, device_of, move, transfer
from kernport.program import Program
from kernport_graph.graph import Buffer, Graph, Tensor
from kernport_graph.memory import plan_memory


class Executable:
    """Runs a graph for one caller at a time, on the device where its arrays live.

    Arguments are copied into the arena, so any arrays of the right shapes will do. The exception
    is an argument that the graph writes to, such as a KV cache: that is recorded by its address,
    and the executable serves only while the argument stays there.
    """

    def __init__(self, graph: Graph, arrays: Sequence[kp.Array]) -> None:
        constants = [x for call in graph.calls for x in (*call.arguments, call.out)]
        device = common_device([*arrays, *constants])
        written = graph.written()
        self._written = [i for i, tensor in enumerate(graph.inputs) if tensor.storage in written]
        self._addresses = self._addresses_of(arrays)

        homes: dict[Buffer, tuple[Any, int]] = {}
        for index in self._written:
            if home := _memory_of(arrays[index], device):
                homes[graph.inputs[index].storage] = home
        borrowed = set(homes)
        results = graph.outputs + [graph.inputs[index] for index in self._written]
        plan = plan_memory(Graph(graph.inputs, graph.calls, results), borrowed)
        arena = device.allocate(plan.nbytes)
        homes |= {buffer: (arena, offset) for buffer, offset in plan.offsets.items()}

        changing = [call.out for call in graph.calls if isinstance(call.out, np.ndarray)]
        uploaded: dict[int, kp.Array] = {}

        def bind(value: Any) -> Any:
            if isinstance(value, Tensor):
                memory, offset = homes[value.storage]
                layout = value.shape, value.dtype, value.strides, offset + value.offset
                return device.view(memory, *layout)
            if not isinstance(value, ARRAY_TYPES) or device_of(value) is device:
                return value
            if any(np.may_share_memory(value, target) for target in changing):
                return value
            if id(value) not in uploaded:
                uploaded[id(value)] = move(value, device)
            return uploaded[id(value)]

        self._copied = {
            index: bind(tensor)
            for index, tensor in enumerate(graph.inputs)
            if tensor.storage not in borrowed
        }
        self._outputs = [bind(output) for output in graph.outputs]
        self.arena_bytes = plan.nbytes
        self.program = Program(
            call._replace(arguments=tuple(map(bind, call.arguments)), out=bind(call.out))
            for call in graph.calls
        )

    def serves(self, arrays: Sequence[kp.Array]) -> bool:
        return self._addresses_of(arrays) == self._addresses

    def run(self, arrays: Sequence[kp.Array]) -> list[kp.Array]:
        """The outputs, as new arrays."""
        for index, slot in self._copied.items():
            _assign(arrays[index], slot)
        self.program.run()
        for index in self._written:
            if index in self._copied:
                _assign(self._copied[index], arrays[index])
        return [output.copy() for output in self._outputs]

    def _addresses_of(self, arrays: Sequence[kp.Array]) -> list[Hashable]:
        return [_address(_checked_target(arrays, index)) for index in self._written]


def _assign(source: kp.Array, destination: kp.Array) -> None:
    if device_of(source) is device_of(destination):
        destination[...] = source
    else:
        transfer(source, destination)


def _checked_target(arrays: Sequence[kp.Array], index: int) -> kp.Array:
    target = arrays[index]
    check_writable(target)
    if any(overlap(other, target) for at, other in enumerate(arrays) if at != index):
        raise kp.InvalidArgument("a jitted function writes to an argument that overlaps another")
    return target


def _address(array: kp.Array) -> Hashable:
    if isinstance(array, kp.DeviceArray):
        return id(array.storage), array.offset, array.strides
    return array.ctypes.data, array.strides


def _memory_of(array: kp.Array, device: kp.Device) -> tuple[Any, int] | None:
    """Where an array starts, if tensors can be laid over it as it is."""
    if device_of(array) is not device or not is_dense(array):
        return None
    if isinstance(array, kp.DeviceArray):
        return array.storage, array.offset
    return np.asarray(array).reshape(-1).view(np.uint8), 0
