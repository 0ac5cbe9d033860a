"""The `jit` decorator."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar, cast

from cachetools import LRUCache

import kernport as kp
from kernport.arguments import as_array
from kernport.devices import device_of
from kernport.dispatch import intercepted
from kernport.routing import current_route
from kernport_graph import trees
from kernport_graph.executable import Executable
from kernport_graph.graph import Graph
from kernport_graph.passes import Constants, optimize
from kernport_graph.tracing import trace

P = ParamSpec("P")
R = TypeVar("R")

MAX_GRAPHS = 16


@dataclass
class _Traced:
    graph: Graph
    result: Hashable
    idle: list[Executable] = field(default_factory=list)


class JitFunction(Generic[P, R]):
    """A function that is traced once for each kind of arguments, and replayed from then on."""

    def __init__(self, function: Callable[P, R]) -> None:
        update_wrapper(self, function, updated=())
        self._function = function
        self._traced: LRUCache[Hashable, _Traced] = LRUCache(MAX_GRAPHS)
        self._constants = Constants()
        self._lock = threading.Lock()

    def __call__(self, *arguments: P.args, **options: P.kwargs) -> R:
        if intercepted():
            return self._function(*arguments, **options)
        traced, arrays = self._trace((arguments, options))
        executable = self._take(traced, arrays)
        try:
            outputs = executable.run(arrays)
        finally:
            traced.idle.append(executable)
        return cast(R, trees.rebuild(traced.result, iter(outputs)))

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., R]:
        return self if instance is None else partial(cast(Any, self), instance)

    def compile(self, *arguments: P.args, **options: P.kwargs) -> Executable:
        """Trace and record for such arguments now, without running, and show the result."""
        traced, arrays = self._trace((arguments, options))
        traced.idle.append(executable := self._take(traced, arrays))
        return executable

    def _trace(self, tree: Any) -> tuple[_Traced, list[kp.Array]]:
        arrays: list[kp.Array] = []
        structure = trees.flatten(tree, arrays)
        key = structure, current_route(), *((x.shape, x.dtype, device_of(x)) for x in arrays)
        try:
            with self._lock:
                traced = self._traced.get(key)
        except TypeError as error:
            raise kp.DTypeError(
                f"a jitted function takes arrays and hashable values: {error}"
            ) from None
        if traced is None:
            examples = [as_array("an argument", array) for array in arrays]
            graph, result = trace(self._function, structure, examples)
            traced = _Traced(optimize(graph, self._constants), result)
            with self._lock:
                self._traced[key] = traced
        return traced, arrays

    def _take(self, traced: _Traced, arrays: list[kp.Array]) -> Executable:
        """An executable that nobody else holds. A new one displaces one whose buffers moved."""
        with self._lock:
            for index, executable in enumerate(traced.idle):
                if executable.serves(arrays):
                    return traced.idle.pop(index)
            del traced.idle[:-1]
        return Executable(traced.graph, arrays)


def jit(function: Callable[P, R]) -> JitFunction[P, R]:
    """Trace a function of kernport calls, array operators and views, and replay it in one call.

    The function's Python code runs once for each combination of array shapes and other argument
    values. Arrays that it captures are held by reference. Results are always new arrays.
    """
    return JitFunction(function)
