"""A graph bound to memory and recorded, ready to replay."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

import kernport as kp
from kernport.arguments import check_writable, is_dense, overlap
from kernport.devices import common_device, device_of, transfer
from kernport.program import Program, Scratch
from kernport_graph.binding import Binder, Constants, dense, home_of, symbols_of
from kernport_graph.graph import Buffer, Graph, Tensor, buffers, reads, writes
from kernport_graph.labels import naming
from kernport_graph.memory import plan_memory
from kernport_graph.results import Results
from kernport_graph.sizes import Size, Symbol, Values, same
from kernport_graph.stretches import Step, Stretch, cut

#: From this many bytes on, working on an array where it lies costs less than copying it.
LARGE = 1 << 16
#: How many combinations of sizes keep their recordings.
MAX_FITS = 4
_LEAST_GROWTH = 1 << 14


class _Fit(NamedTuple):
    """What a run needs for one combination of sizes."""

    binder: Binder
    slots: dict[int, kp.Array]
    steps: list[Step]
    #: None for an output in a lent buffer.
    outputs: list[kp.Array]


class Executable:
    """Runs a graph of operations for one caller at a time, on the device where its arrays live.

    A buffer lies in one of three places:

    - In the arena. Small arguments are copied in, and small results out.
    - In an array that is lent for one run: a large argument or result on the host.
    - In an argument that is held by its address until it moves: a large one that the graph writes
      to, such as a KV cache.

    All sizes share one arena, which grows when a buffer outgrows its room.
    """

    def __init__(
        self, graph: Graph, arrays: Sequence[kp.Array], sizes: Values, lends: bool = True
    ) -> None:
        self.graph = graph
        constants = [x for call in graph.calls for x in (*call.arguments, call.out)]
        self._device, changing = common_device([*arrays, *constants]), graph.changing()
        self._constants = Constants(self._device, changing)
        self._lends = lends and self._device is kp.HOST and not changing
        self._holds = lends

        written = graph.written()
        self._written = [i for i, tensor in enumerate(graph.inputs) if tensor.storage in written]
        self._repeatable = not self._written and not changing
        self._depends = [symbols_of(*call.arguments, call.out) for call in graph.calls]
        self._symbols = [*symbols_of(*graph.inputs, *graph.outputs).union(*self._depends)]
        used = [*buffers(*graph.inputs, *graph.outputs)]
        used += [buffer for call in graph.calls for buffer in (*reads(call), *writes(call))]
        self._derived = {buffer for buffer in used if buffer.source}
        self._room = {each: sizes.of(each.nbytes) for each in used if not each.source}
        self._elastic = [buffer for buffer in self._room if isinstance(buffer.nbytes, Size)]
        self._grown: set[Buffer] = set()
        self._first = sizes
        self._moving: set[Symbol] = set()

        self._fits: dict[tuple[int, ...], _Fit] = {}
        self._stretches: list[Stretch] = []
        self._scratch: Scratch = {}
        self._results = Results()
        self.follow(arrays)

    @cached_property
    def calls(self) -> list[kp.Call]:
        """The graph's calls on arrays. This and the next four are for `JitFunction.compile`."""
        return [*map(self._binder.call, self.graph.calls)]

    @cached_property
    def inputs(self) -> list[kp.Array]:
        return [*map(self._binder.value, self.graph.inputs)]

    @cached_property
    def outputs(self) -> list[kp.Array]:
        return [*map(self._binder.value, self.graph.outputs)]

    @cached_property
    def program(self) -> Program:
        return Program(self.calls)

    @property
    def labels(self) -> list[str]:
        return [call.label for call in self.graph.calls]

    def serves(self, arrays: Sequence[kp.Array]) -> bool:
        """Whether the arguments that it holds are still where they were."""
        return not self._written or self._addresses_of(arrays) == self._addresses

    def follow(self, arrays: Sequence[kp.Array]) -> None:
        """Hold these arguments from now on."""
        self._addresses = self._addresses_of(arrays)
        held = compress(self._written, self._addresses)
        self._held = {self.graph.inputs[at].storage: home_of(arrays[at]) for at in held}
        self._plan()

    def run(self, arrays: Sequence[kp.Array], sizes: Values | None = None) -> list[Any]:
        """The outputs, as new arrays, for arguments that it serves."""
        sizes = self._first if sizes is None else sizes
        key = tuple(map(sizes.__getitem__, self._symbols))
        _, slots, steps, outputs = fit = self._fits.get(key) or self._fit(key, sizes)
        self._constants.refresh()
        for index, slot in slots.items():
            _assign(arrays[index], slot)
        lent = {}
        for index, buffer in self._lent_inputs:
            lent[buffer] = dense(arrays[index])
        for buffer in self._lent_results:
            lent[buffer] = self._results.allocate(buffer, sizes.of(buffer.nbytes))
        try:
            for step in steps:
                step(lent)
        except kp.KernportError:
            if self._repeatable and any(self.labels):
                self._blame(fit, arrays, lent)
            raise
        for index in self._written:
            if index in slots:
                _assign(slots[index], arrays[index])
        return self._hand_over(fit, lent) if lent else [output.copy() for output in outputs]

    def _hand_over(self, fit: _Fit, lent: dict[Buffer, kp.Array]) -> list[kp.Array]:
        binder = fit.binder.lending(lent)
        unclaimed, results = set(self._lent_results), []
        for tensor, array in zip(self.graph.outputs, fit.outputs, strict=True):
            result = binder.value(tensor) if array is None else array
            whole = array is None and result.nbytes == lent[tensor.storage].nbytes
            if whole and tensor.storage in unclaimed and result.flags.c_contiguous:
                unclaimed.remove(tensor.storage)
                results.append(result)
            else:
                results.append(result.copy())
        return results

    def _fit(self, key: tuple[int, ...], sizes: Values) -> _Fit:
        moved = {symbol for symbol in self._symbols if sizes[symbol] != self._first[symbol]}
        if not moved <= self._moving:
            self._moving |= moved
            self._forget()
        if self._grow(sizes):
            self._plan()
        if not self._stretches:
            self._stretches = cut(
                self.graph.calls, self._depends, self._moving, self._lent, self._scratch
            )
        if len(self._fits) >= MAX_FITS:
            del self._fits[next(iter(self._fits))]
        binder = Binder(self._constants, sizes, self._homes)
        inputs = enumerate(self.graph.inputs)
        self._fits[key] = _Fit(
            binder,
            {at: binder.value(x) for at, x in inputs if x.storage in self._offsets},
            [stretch.step(binder, sizes) for stretch in self._stretches],
            [None if self._lent & {*buffers(x)} else binder.value(x) for x in self.graph.outputs],
        )
        return self._fits[key]

    def _grow(self, sizes: Values) -> bool:
        """Doubling keeps new plans rare. The system gives no memory to what is never touched."""
        tight = [
            x for x in self._elastic if sizes.of(x.nbytes) > self._room[x] and x in self._offsets
        ]
        for buffer in tight:
            self._room[buffer] = max(sizes.of(buffer.nbytes), 2 * self._room[buffer], _LEAST_GROWTH)
        self._grown.update(tight)
        return bool(tight)

    def _plan(self) -> None:
        self._forget()
        graph, inputs = self.graph, {*buffers(*self.graph.inputs)}

        def worth_lending(buffer: Buffer) -> bool:
            return self._lends and (self._room.get(buffer, 0) >= LARGE or buffer in self._grown)

        self._lent_inputs = [
            (index, tensor.storage)
            for index, tensor in enumerate(graph.inputs)
            if index not in self._written and worth_lending(tensor.storage)
        ]
        whole = [x.storage for x in graph.outputs if _fills_buffer(x) and x.storage not in inputs]
        self._lent_results = [*filter(worth_lending, dict.fromkeys(whole))]
        self._lent = {*self._lent_results, *(buffer for _, buffer in self._lent_inputs)}

        results = graph.outputs + [graph.inputs[index] for index in self._written]
        elsewhere = self._lent | self._derived | self._held.keys()
        plan = plan_memory(Graph(graph.inputs, graph.calls, results), elsewhere, self._room)
        self._offsets, self.arena_bytes = plan.offsets, plan.nbytes
        self.arena = self._device.allocate(plan.nbytes)
        self._homes = {buffer: (self.arena, at) for buffer, at in plan.offsets.items()} | self._held

    def _forget(self) -> None:
        self._fits, self._stretches = {}, []

    @cached_property
    def _binder(self) -> Binder:
        return Binder(self._constants, self._first, self._homes)

    def _blame(self, fit: _Fit, arrays: Sequence[kp.Array], lent: dict[Buffer, kp.Array]) -> None:
        """A replay cannot say which call failed. Running them one by one raises with its label."""
        for index, slot in fit.slots.items():
            _assign(arrays[index], slot)
        binder = fit.binder.lending(lent)
        for call in self.graph.calls:
            with naming(call.label):
                Program([binder.call(call)], self._scratch).run()

    def _addresses_of(self, arrays: Sequence[kp.Array]) -> list[Hashable]:
        return [self._address(checked_target(arrays, index)) for index in self._written]

    def _address(self, array: kp.Array) -> Hashable:
        """None for an argument that is better copied, or has to be."""
        if not self._holds or device_of(array) is not self._device or not is_dense(array):
            return None
        if isinstance(array, kp.DeviceArray):
            return id(array.storage), array.offset
        return (array.ctypes.data, array.nbytes) if array.nbytes >= LARGE else None


def _fills_buffer(value: Any) -> bool:
    return type(value) is Tensor and same(value.size * value.dtype.itemsize, value.storage.nbytes)


def _assign(source: kp.Array, destination: kp.Array) -> None:
    if type(source) is type(destination) is np.ndarray or (
        device_of(source) is device_of(destination)
    ):
        destination[...] = source
    else:
        transfer(source, destination)


def checked_target(arrays: Sequence[kp.Array], index: int) -> kp.Array:
    target = arrays[index]
    check_writable(target)
    if any(overlap(other, target) for at, other in enumerate(arrays) if at != index):
        raise kp.InvalidArgument("a jitted function writes to an argument that overlaps another")
    return target
