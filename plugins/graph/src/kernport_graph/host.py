"""Any Python function of arrays as a node of a graph."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

import kernport as kp
from kernport.backend import FALLBACK
from kernport.devices import common_device, move
from kernport.dispatch import intercepting
from kernport.dtypes import is_real
from kernport.routing import current_route
from kernport_graph import trees
from kernport_graph.graph import Misfit, Node, Tensor
from kernport_graph.labels import current_label
from kernport_graph.sizes import Values
from kernport_graph.tracing import current_tracer


class HostCall(Node):
    def __init__(self, name: str, function: Callable[..., Any], arguments: Hashable) -> None:
        self._name, self._label = name, current_label.get()
        self._function, self._arguments = function, arguments
        self.result: Hashable = None

    def run(self, arrays: list[Any], sizes: Values) -> list[Any]:
        results: list[Any] = []

        def step() -> None:
            arguments = trees.rebuild(self._arguments, map(_read_only, arrays), sizes)
            result = trees.map_leaves(_as_array, self._function(*arguments))
            structure = trees.flatten(result, results)
            if self.result not in (None, structure):
                raise Misfit if self.scope else kp.ShapeError(f"{self._name} gave other results")
            self.result = structure

        if timer := current_route().timer:
            call = kp.Call(self._name, (*arrays,), (), np.dtype(bool), None, self._label)
            timer(FALLBACK, call, step)
        else:
            step()
        device = common_device(arrays)
        # The function may have returned an argument, or something that it keeps.
        copies = [np.array(result, order="C") for result in results]
        return [move(each, device) if is_real(each.dtype) else each for each in copies]


def host_call(
    function: Callable[..., Any],
    *arguments: Any,
    name: str | None = None,
    returns: tuple[Sequence[Any], Any] | list[tuple[Sequence[Any], Any]] | None = None,
) -> Any:
    """`function(*arguments)` on NumPy arrays, at this point of each run of a traced function.

    Arguments and results may be nested in tuples, lists and dicts, and arrays may have any dtype.
    The function must not write to its arguments, and may be called more often than the graph is.

    `returns` is the result's shape and dtype, or a list of such pairs for a tuple of results.
    Without it the shapes may depend on the data: the graph so far is run to get an example, and
    each axis of the result is a new size.
    """
    if (tracer := current_tracer()) is None:
        return trees.map_leaves(_as_array, function(*arguments))
    name = f"host {name or getattr(function, '__name__', 'function')}"
    arrays: list[Any] = []
    node = HostCall(name, function, trees.flatten(arguments, arrays))
    if returns is None:
        frame = tracer.examples()
        tracer.check(arrays)
        with intercepting(None):
            results = node.run([*map(frame.value, arrays)], frame.sizes)
    if tracer.arrays:
        tracer.arrays.defer(function)
    if returns is None:
        return trees.rebuild(node.result, iter(tracer.add_open(name, node, arrays, results)))
    pairs = returns if isinstance(returns, list) else [returns]
    out: list[Tensor] = [tracer.new(tuple(shape), np.dtype(dtype)) for shape, dtype in pairs]
    tracer.add(name, node, arrays, out)
    return tuple(out) if isinstance(returns, list) else out[0]


def _as_array(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, int | float | np.generic) else value


def _read_only(array: kp.Array) -> kp.Array:
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view
