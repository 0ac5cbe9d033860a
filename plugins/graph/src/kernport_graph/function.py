"""The `jit` decorator."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial, update_wrapper, wraps
from pkgutil import resolve_name
from types import MethodType
from typing import Any, Generic, NamedTuple, ParamSpec, TypeAlias, TypeVar, cast, overload

import numpy as np

import kernport as kp
from kernport.arguments import as_array
from kernport.devices import device_of
from kernport.dispatch import intercepted
from kernport.dtypes import is_real
from kernport.errors import unknown
from kernport.routing import current_route
from kernport_graph import trees
from kernport_graph.capture.kinds import Unreplayable
from kernport_graph.capture.state import Capture
from kernport_graph.executable import Executable
from kernport_graph.graph import Graph, Misfit, node_of
from kernport_graph.passes import Constants
from kernport_graph.sizes import Values
from kernport_graph.traces import MAX_GRAPHS, Trace, Traces
from kernport_graph.tracing import NoValues
from kernport_graph.variants import Axes, Variant

P = ParamSpec("P")
R = TypeVar("R")

#: NumPy's operators mean something else for other subclasses.
_PLAIN_ARRAYS = np.ndarray, np.memmap


_Run: TypeAlias = tuple[Variant, list[kp.Array], Values]


class _Given(NamedTuple):
    """A call's arguments, taken apart."""

    traces: Traces
    structure: Hashable
    arrays: list[kp.Array]
    #: The function, and the other arguments that may have state.
    objects: list[Any]


class JitFunction(Generic[P, R]):
    """A function that is traced once for each kind of arguments, and replayed from then on."""

    def __init__(self, function: Callable[P, R], varying: Mapping[str, Any] | None = None) -> None:
        update_wrapper(self, function, updated=())
        self._function, self._varying = function, varying or {}
        # It needs no lock, which a fork could leave held.
        self._traces: Callable[[Hashable], Traces] = lru_cache(MAX_GRAPHS)(lambda _: Traces())
        self._constants = Constants()
        parameters = inspect.signature(function).parameters if varying else {}
        for name in self._varying:
            if name not in parameters:
                raise kp.InvalidArgument(unknown("parameter", name, parameters))

    def __call__(self, *arguments: P.args, **options: P.kwargs) -> R:
        if intercepted():
            return self._function(*arguments, **options)
        try:
            given = self._look_up((arguments, options))
            variant, outputs, sizes = self._replay(given) or self._trace_and_run(given)
        except (Misfit, Unreplayable):
            pass  # The former if a host function or a rounding has not repeated what the trace saw.
        else:
            return cast(R, trees.rebuild(variant.result, iter(outputs), sizes))
        return self._function(*arguments, **options)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., R]:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Traces stay behind: each process makes its own, for its own backends."""
        name = getattr(self, "__qualname__", "")
        if _global(self.__module__, name) is not self:
            return JitFunction, (self._function, self._varying)
        return name if self.__module__ != "__main__" else (_revive, (self._plain, self._varying))

    @cached_property
    def _plain(self) -> Callable[P, R]:
        """The function under a name that leads to it, since its own leads to this object.

        pickle sends that name. cloudpickle sends the code, for processes that lack the script.
        """
        function = self._function
        plain = wraps(function)(lambda *arguments, **options: function(*arguments, **options))
        plain.__qualname__ += "._plain"
        return plain

    def graph(self, *arguments: P.args, **options: P.kwargs) -> Graph:
        """The optimized graph for such arguments. Printing it shows each call and its backend."""
        return self._fitting((arguments, options))[0].graph

    def compile(self, *arguments: P.args, **options: P.kwargs) -> Executable:
        """The graph for exactly such arguments, laid out in one arena with them and its results."""
        try:
            variant, arrays, sizes = self._fitting((arguments, options), runs=False)
        except NoValues as label:
            raise kp.Unsupported(
                f"{str(label) or 'the graph'} needs Python to run it, and to find its shapes"
            ) from None
        for call in filter(node_of, variant.graph.calls):
            raise kp.Unsupported(
                f"{call.label or 'the graph'} needs Python to run it ({call.operation})"
            )
        return Executable(variant.graph, arrays, sizes, lends=False)

    def _look_up(self, tree: Any) -> _Given:
        arrays: list[kp.Array] = []
        objects: list[Any] = [self._function]
        structure, varying = trees.flatten(tree, arrays, objects), self._varying
        kinds = [(x.ndim if varying else x.shape, x.dtype, device_of(x), type(x)) for x in arrays]
        key: Any = structure, current_route(), *kinds
        try:
            traces = self._traces(key)
        except TypeError as error:
            raise kp.DTypeError(
                f"a jitted function takes arrays and hashable values: {error}"
            ) from None
        return _Given(traces, structure, arrays, objects)

    def _replay(self, given: _Given) -> _Run | None:
        traces, _, arrays, objects = given
        for trace in (tried := traces.all):
            if trace.capture.holds(objects) and (run := self._run(trace, arrays)):
                traces.replays += 1
                if trace is not tried[0]:
                    traces.promote(trace)
                return run
        return None

    def _run(self, trace: Trace, arrays: list[kp.Array]) -> _Run | None:
        variant = trace.variant
        if trace.is_aliased(arrays):
            raise Unreplayable("it writes to an argument that it also captures, or the reverse")
        if trace.converts:
            arrays = [*map(_traceable, arrays)]
        # Without varying sizes, the key has said all that there is to check.
        if (sizes := variant.fit(arrays, Values()) if self._varying else Values()) is None:
            return None
        try:
            return variant, variant.runner.run(arrays, sizes), sizes
        except Misfit:
            return None

    def _trace_and_run(self, given: _Given) -> _Run:
        traces = given.traces
        if traces.should_pause():
            raise Unreplayable("its state changes too often")
        if not all(each.capture.holds(given.objects) for each in traces.all[:1]):
            traces.note_waste()
        try:
            trace = self._trace(given)
        except Unreplayable:
            traces.note_waste()
            raise
        if (run := self._run(trace, given.arrays)) is None:
            raise Misfit
        return run

    def _fitting(self, tree: Any, runs: bool = True) -> tuple[Variant, list[kp.Array], Values]:
        try:
            given = self._look_up(tree)
            arrays = [*map(_traceable, given.arrays)]
            for variant, capture, _ in given.traces.all:
                sizes = variant.fit(arrays, Values())
                if sizes is not None and capture.holds(given.objects):
                    return variant, arrays, sizes
            variant = self._trace(given, runs).variant
        except Unreplayable as reason:
            raise kp.Unsupported(
                f"the function has no graph, and runs directly: {reason}"
            ) from None
        return variant, arrays, cast(Values, variant.fit(arrays, Values()))

    def _trace(self, given: _Given, runs: bool = True) -> Trace:
        """`runs` says whether the arrays' values may serve to find a shape."""
        traces, structure, arrays, objects = given
        arrays = [*map(_traceable, arrays)]
        axes, examples = self._axes(structure, arrays), arrays if runs else None
        capture = Capture(objects)
        function = partial(capture.call, self._function)
        variant = Variant(function, structure, arrays, axes, examples, self._constants)
        capture.seal()
        converted = {at for at, x in enumerate(given.arrays) if x is not arrays[at]}
        if converted.intersection(variant.written):
            raise kp.DTypeError("a jitted function can write only to arrays in native byte order")
        trace = Trace(variant, capture, bool(converted))
        # If a library has changed what the function read, the trace is right for this call alone.
        if capture.holds(objects):
            traces.add(trace, objects)
        else:
            traces.note_waste()
        return trace

    def _axes(self, structure: Hashable, arrays: list[kp.Array]) -> Axes:
        # One array may be passed twice, so each place gets an object of its own.
        places = [np.empty((), object) for _ in arrays]
        found: dict[int, Mapping[int, str]] = {}
        if self._varying:
            arguments, options = trees.rebuild(structure, iter(places))
            given = inspect.signature(self._function).bind(*arguments, **options).arguments
            for name, axes in self._varying.items():
                found.update(_spread(name, axes, given.get(name)))
        return [found.get(id(place), {}) for place in places]


def _global(module: str, name: str) -> object:
    with suppress(AttributeError, ImportError, ValueError):
        return resolve_name(f"{module}:{name}")
    return None


def _revive(plain: Callable[P, R], varying: Mapping[str, Any]) -> JitFunction[P, R]:
    """The script's own object if there is one, so that its traces serve every task."""
    own = _global(plain.__module__, plain.__qualname__.removesuffix("._plain"))
    is_same = isinstance(own, JitFunction) and own._plain is plain
    return cast(JitFunction[P, R], own) if is_same else JitFunction(plain, varying)


def _spread(name: str, axes: Any, tree: Any) -> Iterator[tuple[int, Mapping[int, str]]]:
    """Pair each array of an argument, by its id, with its part of `varying`."""
    if axes is None or tree is None:
        return
    if isinstance(axes, Mapping) and all(isinstance(axis, int) for axis in axes):
        trees.flatten(tree, arrays := list[Any]())
        yield from ((id(array), axes) for array in arrays)
    elif isinstance(axes, Mapping) and isinstance(tree, dict):
        for key, branch in tree.items():
            yield from _spread(name, axes.get(key), branch)
    elif isinstance(axes, list | tuple) and isinstance(tree, list | tuple):
        for part, branch in zip(axes, tree, strict=False):
            yield from _spread(name, part, branch)
    else:
        raise kp.InvalidArgument(f"varying has {axes!r} for {name}, in place of {{axis: name}}")


def _traceable(array: kp.Array) -> kp.Array:
    """Arrays of other things than real numbers can only reach host calls, and go as they are."""
    if isinstance(array, np.ndarray) and type(array) not in _PLAIN_ARRAYS:
        raise Unreplayable(f"it is given a {type(array).__name__}")
    return array if array.dtype.isnative or not is_real(array.dtype) else as_array("x", array)


@overload
def jit(
    function: Callable[P, R], *, varying: Mapping[str, Any] | None = None
) -> JitFunction[P, R]: ...
@overload
def jit(*, varying: Mapping[str, Any]) -> Callable[[Callable[P, R]], JitFunction[P, R]]: ...
def jit(function: Any = None, *, varying: Mapping[str, Any] | None = None) -> Any:
    """Trace a function of kernport calls, array operators and views, and replay it in one call.

    The function's Python code runs once for each combination of array shapes and other argument
    values, and again when a variable, an attribute or an array that it has read changes. What no
    replay could repeat, such as an assignment to an attribute, makes it run directly.

    `varying` names axes whose sizes may change without a new trace, by parameter:
    `{"ids": {0: "batch", 1: "length"}}`. For a parameter that holds several arrays, such as `*xs`,
    one such dict serves them all, or a list or dict has one for each.
    """
    if function is None:
        return partial(JitFunction, varying=varying)
    return JitFunction(function, varying)
