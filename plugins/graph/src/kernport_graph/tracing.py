"""Runs a function on tensors to learn its graph. Shape errors surface here, before any kernel."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import kernport as kp
from kernport.dispatch import intercepting, interceptor
from kernport.views import Shape
from kernport_graph import trees
from kernport_graph.binding import dense
from kernport_graph.capture.arrays import Arrays
from kernport_graph.graph import Buffer, Graph, Node, Tensor, buffers, node_call, writes
from kernport_graph.labels import current_label
from kernport_graph.passes import Constants
from kernport_graph.segments import Frame, Segments, Undo
from kernport_graph.sizes import Examples, Scope, example


class NoValues(BaseException):
    """Code that is traced without being run, such as a branch not taken, has asked for values.

    It must pass through whatever handlers the traced code has. Its text is the asker's label.
    """


class Tracer:
    """Notes calls. Where a shape depends on data, it runs those so far on the example arguments.

    The tracer of a branch or a loop has a parent, whose tensors become further inputs.
    """

    def __init__(
        self, inputs: list[Tensor], examples: Sequence[Any] | None, origin: "Tracer | Constants"
    ) -> None:
        self.graph = Graph([*inputs], [], [])
        self.parent = origin if isinstance(origin, Tracer) else None
        self.constants: Constants = origin.constants if isinstance(origin, Tracer) else origin
        #: Set while the function is watched, which all but a bare `trace` is.
        self.arrays: Arrays | None = self.parent.arrays if self.parent else None
        self.scopes: list[Scope] = []
        self._wholes = {tensor.storage: tensor for tensor in inputs}
        self._examples, self._frame, self._done = examples, Frame({}, Examples()), 0
        self._started, self._undo = False, Undo()

    def __call__(self, call: kp.Call) -> Any:
        if call.out is None:
            call = call._replace(out=self.new(call.shape, call.dtype))
        if self.arrays:
            arguments = tuple(map(self.arrays.traced, call.arguments))
            out = self.arrays.written(call.out, is_nested=self.parent is not None)
            call = call._replace(arguments=arguments, out=out)
        self.check([*call.arguments, call.out])
        if any(buffer.source for buffer in writes(call)):
            raise kp.InvalidArgument("out is read-only")
        self.graph.calls.append(call._replace(label=call.label or current_label.get()))
        return call.out

    def trace(self, function: Callable[..., Any], structure: Hashable) -> Hashable:
        """Trace a function of the inputs, and give the structure of its result."""
        try:
            with intercepting(self):
                arguments, options = trees.rebuild(structure, iter(self.graph.inputs))
                returned = function(*arguments, **options)
                result: Hashable = trees.flatten(returned, outputs := list[Any]())
                self.graph.outputs += map(self.arrays.traced, outputs) if self.arrays else outputs
        finally:
            with intercepting(None):
                self._undo.restore()
        self.check(self.graph.outputs)
        return result

    def check(self, values: Sequence[Any]) -> None:
        for buffer in buffers(*values):
            self._reach(buffer)

    def new(self, shape: Shape, dtype: Any) -> Tensor:
        tensor = Tensor.new(shape, dtype)
        self._wholes[tensor.storage] = tensor
        return tensor

    def add(self, name: str, node: Node, arguments: Sequence[Any], out: list[Tensor]) -> None:
        self(node_call(name, node, arguments, out))

    def add_open(
        self,
        name: str,
        node: Node,
        arguments: Sequence[Any],
        results: Sequence[Any],
        known: Callable[[int, int], Any] = lambda result, axis: None,
    ) -> list[Tensor]:
        """Add a node that has been run on the examples. Each size not `known` is a new symbol."""
        self.scopes.append(scope := Scope())
        node.scope, out = scope, []
        for at, result in enumerate(results):
            shape = [known(at, axis) for axis in range(result.ndim)]
            for axis, size in enumerate(result.shape):
                if example(shape[axis]) != size:
                    shape[axis] = scope.new(f"n{len(self.scopes)}_{len(scope.axes)}", size)
            out.append(self.new(tuple(shape), result.dtype))
        self.add(name, node, arguments, out)
        self._frame.arrays.update(zip(buffers(*out), results, strict=True))
        self._done += 1
        return out

    def examples(self) -> Frame:
        """The values of all tensors so far. What that writes outside is undone at the end."""
        if self._examples is None:
            raise NoValues(current_label.get())
        with intercepting(None):
            if not self._started:
                given = zip(buffers(*self.graph.inputs), map(dense, self._examples), strict=False)
                outer = self.parent.examples().arrays if self.parent else {}
                self._frame.arrays, self._started = ChainMap(dict(given), outer), True
            pending = Graph([], self.graph.calls[self._done :], [])
            self.protect(pending)
            self._done = len(self.graph.calls)
            Segments(pending.calls, {*self._frame.arrays}, {*self._wholes}).run(self._frame)
        return self._frame

    def protect(self, graph: Graph, captured: Sequence[Tensor] = ()) -> None:
        """Prepare to undo what running a graph on the examples does to arrays from outside."""
        self.check(captured)
        outside = graph.written().intersection(buffers(*self.graph.inputs))
        self._undo.save([*(self._frame.arrays[buffer] for buffer in outside), *graph.changing()])

    def _reach(self, buffer: Buffer) -> Tensor | None:
        if buffer.source or buffer in self._wholes:
            return self._wholes.get(buffer)
        if not self.parent or (whole := self.parent._reach(buffer)) is None:
            raise kp.InvalidArgument("a tensor from another trace has no values in this one")
        self._wholes[buffer] = whole
        self.graph.inputs.append(whole)
        return whole


def current_tracer() -> Tracer | None:
    handler = interceptor.get()
    return handler if isinstance(handler, Tracer) else None


def trace(
    function: Callable[..., Any], structure: Hashable, arrays: Sequence[kp.Array]
) -> tuple[Graph, Hashable]:
    """The graph for arguments like these, before any pass, and the structure of the result."""
    tracer = Tracer([Tensor.new(array.shape, array.dtype) for array in arrays], arrays, Constants())
    result = tracer.trace(function, structure)
    return tracer.graph, result
