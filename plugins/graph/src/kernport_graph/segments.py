"""Runs any graph: its operations in recorded segments, and from Python the nodes between them."""

from collections.abc import Callable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, TypeAlias

from numpy.lib.stride_tricks import as_strided

import kernport as kp
from kernport.arguments import is_dense
from kernport.devices import device_of
from kernport_graph.binding import contents, home_of, match, view
from kernport_graph.executable import checked_target
from kernport_graph.graph import Buffer, Graph, Misfit, Tensor, buffers, node_of
from kernport_graph.labels import naming
from kernport_graph.pool import Pool
from kernport_graph.sizes import Scope, Values

#: The passes. They see one segment at a time, and so never a node.
Improve: TypeAlias = Callable[[Graph], Graph]


@dataclass
class Frame:
    """What a run knows so far. Each buffer's contents are an array of their own."""

    arrays: MutableMapping[Buffer, Any]
    sizes: Values

    def value(self, value: Any) -> Any:
        if type(value) is not Tensor:
            return self.sizes.of(value)
        buffer = value.storage
        whole = contents(value, self.sizes) if buffer.source else self.arrays[buffer]
        if not whole.dtype.hasobject:
            return view(value, self.sizes, device_of(whole), home_of(whole))
        first = whole.reshape(-1)[self.sizes.of(value.offset) // whole.itemsize :]
        return as_strided(first, self.sizes.all(value.shape), self.sizes.all(value.strides))


class Undo:
    """Puts back the arrays that a run wrote to before it was given up."""

    def __init__(self) -> None:
        self._saved: list[tuple[kp.Array, kp.Array]] = []

    def save(self, arrays: Iterable[kp.Array]) -> None:
        self._saved += [(array, array.copy()) for array in arrays if _is_writable(array)]

    def restore(self) -> None:
        for array, saved in reversed(self._saved):
            array[...] = saved


class Segments:
    """Calls of any kind, which leave in a frame the buffers that are wanted afterwards."""

    def __init__(
        self,
        calls: Sequence[kp.Call],
        known: set[Buffer],
        wanted: set[Buffer],
        improve: Improve = lambda graph: graph,
    ) -> None:
        groups = [[*run] for _, run in groupby(calls, lambda call: node_of(call) and id(call))]
        used = [_wholes(group) for group in groups]
        last_use = {buffer: at for at, tensors in enumerate(used) for buffer in tensors}
        self.calls: list[kp.Call] = []
        self._steps: list[tuple[Callable[[Frame], None], set[Buffer]]] = []
        known = set(known)
        for at, (group, tensors) in enumerate(zip(groups, used, strict=True)):
            spent = {each for each in tensors if last_use[each] == at} - wanted
            if node_of(group[0]):
                self.calls += group
                self._steps.append((partial(_run_node, group[0]), spent))
            else:
                inputs = [tensor for each, tensor in tensors.items() if each in known]
                made = [each for each in tensors if each not in known and each not in spent]
                graph = improve(Graph(inputs, group, [tensors[each] for each in made]))
                self.calls += graph.calls
                self._steps.append((partial(_run_operations, Pool(graph), made), spent))
            known.update(tensors)

    def run(self, frame: Frame) -> None:
        for step, spent in self._steps:
            step(frame)
            for buffer in spent:
                frame.arrays.pop(buffer, None)


class Runner:
    """Runs a graph that has nodes in it. One that ends in a `Misfit` has changed nothing."""

    def __init__(self, graph: Graph, improve: Improve) -> None:
        inputs, written = [*buffers(*graph.inputs)], graph.written()
        wanted = {*inputs, *buffers(*graph.outputs)}
        self._segments = Segments(graph.calls, {*inputs}, wanted, improve)
        self.graph = Graph(graph.inputs, self._segments.calls, graph.outputs)
        self._written = [at for at, buffer in enumerate(inputs) if buffer in written]
        last = max((at for at, call in enumerate(graph.calls) if may_misfit(call)), default=-1)
        risky = Graph([], graph.calls[: last + 1], [])
        self._risked = [at for at in self._written if inputs[at] in risky.written()]
        self._risked_captures = risky.changing()

    def run(self, arrays: Sequence[kp.Array], sizes: Values) -> list[kp.Array]:
        for at in self._written:
            checked_target(arrays, at)
        own = [array if is_dense(array) else array.copy() for array in arrays]
        frame, undo = Frame(dict(zip(buffers(*self.graph.inputs), own, strict=True)), sizes), Undo()
        undo.save([*(own[at] for at in self._risked), *self._risked_captures])
        try:
            self._segments.run(frame)
        except Misfit:
            undo.restore()
            raise
        for at in self._written:
            if own[at] is not arrays[at]:
                arrays[at][...] = own[at]
        claimed = {*buffers(*self.graph.inputs)}
        return [_result(output, frame, claimed) for output in self.graph.outputs]


def runner_for(graph: Graph, improve: Improve) -> Runner | Pool:
    """Arrays of Python objects, such as strings and lists, cannot lie in an arena."""
    opaque = any(x.dtype.hasobject for x in (*graph.inputs, *graph.outputs))
    if opaque or any(map(node_of, graph.calls)):
        return Runner(graph, improve)
    return Pool(improve(graph))


def may_misfit(call: kp.Call) -> bool:
    return bool((node := node_of(call)) and node.scope)


def _is_writable(array: kp.Array) -> bool:
    return isinstance(array, kp.DeviceArray) or bool(array.flags.writeable)


def _result(output: Any, frame: Frame, claimed: set[Buffer]) -> kp.Array:
    """A buffer that the run made is handed over as it is, to the first output that fills it."""
    array = frame.value(output)
    for buffer in buffers(output):
        fills = not buffer.source and array.size == frame.arrays[buffer].size and is_dense(array)
        if fills and buffer not in claimed:
            claimed.add(buffer)
            return array
    return array.copy()


def _wholes(calls: Sequence[kp.Call]) -> dict[Buffer, Tensor]:
    """For each buffer that the calls use, a flat tensor that fills it."""
    found = {}
    for call in calls:
        for x in (*call.arguments, *(call.out if isinstance(call.out, tuple) else [call.out])):
            if type(x) is Tensor and not x.storage.source and x.storage not in found:
                size = x.dtype.itemsize
                found[x.storage] = Tensor(
                    x.storage, (x.storage.nbytes // size,), x.dtype, (size,), 0
                )
    return found


def _run_operations(pool: Pool, made: list[Buffer], frame: Frame) -> None:
    arrays = [frame.arrays[tensor.storage].reshape(-1) for tensor in pool.graph.inputs]
    results = pool.run(arrays, frame.sizes)
    frame.arrays.update(zip(made, results, strict=True))


def _run_node(call: kp.Call, frame: Frame) -> None:
    node, *arguments = call.arguments
    out: Any = call.out
    with naming(call.label):
        results = node.run([*map(frame.value, arguments)], frame.sizes)
        if not match(out, results, node.scope or Scope(), frame.sizes):
            if node.scope:
                raise Misfit
            found = [f"{result.dtype} {result.shape}" for result in results]
            raise kp.ShapeError(f"{call.operation} gave {', '.join(found)} in place of {out}")
    frame.arrays.update(zip(buffers(*out), results, strict=True))
