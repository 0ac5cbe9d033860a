"""The `jit` decorator."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial, update_wrapper, wraps
from pkgutil import resolve_name
from typing import Any, Generic, ParamSpec, TypeVar, cast, overload

import numpy as np

import kernport as kp
from kernport.arguments import as_array
from kernport.devices import device_of
from kernport.dispatch import intercepted
from kernport.dtypes import is_real
from kernport.errors import unknown
from kernport.routing import current_route
from kernport_graph import trees
from kernport_graph.executable import Executable
from kernport_graph.graph import Graph, Misfit, node_of
from kernport_graph.passes import Constants
from kernport_graph.sizes import Values
from kernport_graph.tracing import NoValues
from kernport_graph.variants import Axes, Variant, run_any

P = ParamSpec("P")
R = TypeVar("R")

MAX_GRAPHS = 16


class JitFunction(Generic[P, R]):
    """A function that is traced once for each kind of arguments, and replayed from then on."""

    def __init__(self, function: Callable[P, R], varying: Mapping[str, Any] | None = None) -> None:
        update_wrapper(self, function, updated=())
        self._function, self._varying = function, varying or {}
        # It needs no lock, which a fork could leave held.
        self._variants: Callable[[Hashable], list[Variant]] = lru_cache(MAX_GRAPHS)(lambda _: [])
        self._constants = Constants()
        parameters = inspect.signature(function).parameters if varying else {}
        for name in self._varying:
            if name not in parameters:
                raise kp.InvalidArgument(unknown("parameter", name, parameters))

    def __call__(self, *arguments: P.args, **options: P.kwargs) -> R:
        if intercepted():
            return self._function(*arguments, **options)
        variants, structure, arrays = self._look_up((arguments, options))
        if variants and variants[0].certain and not self._varying:
            variant, sizes = variants[0], Values()  # The key has said all that there is to check.
            outputs = variant.runner.run(arrays, sizes)
        else:
            try:
                variant, outputs, sizes = self._run(variants, structure, arrays)
            except Misfit:  # A host function or a rounding has not repeated what the trace saw.
                return self._function(*arguments, **options)
        return cast(R, trees.rebuild(variant.result, iter(outputs), sizes))

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., R]:
        return self if instance is None else partial(cast(Any, self), instance)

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

    def _look_up(self, tree: Any) -> tuple[list[Variant], Hashable, list[kp.Array]]:
        arrays: list[kp.Array] = []
        structure, varying = trees.flatten(tree, arrays), self._varying
        kinds = [(x.ndim if varying else x.shape, x.dtype, device_of(x)) for x in arrays]
        key = structure, current_route(), *kinds
        try:
            variants = self._variants(key)
        except TypeError as error:
            raise kp.DTypeError(
                f"a jitted function takes arrays and hashable values: {error}"
            ) from None
        return variants, structure, [*map(_native, arrays)]

    def _run(
        self, variants: list[Variant], structure: Hashable, arrays: list[kp.Array]
    ) -> tuple[Variant, list[kp.Array], Values]:
        with suppress(Misfit):
            return run_any(variants, arrays, Values())
        return run_any([self._trace(variants, structure, arrays)], arrays, Values())

    def _fitting(self, tree: Any, runs: bool = True) -> tuple[Variant, list[kp.Array], Values]:
        variants, structure, arrays = self._look_up(tree)
        for variant in variants[:]:
            if (sizes := variant.fit(arrays, Values())) is not None:
                return variant, arrays, sizes
        variant = self._trace(variants, structure, arrays, runs)
        return variant, arrays, cast(Values, variant.fit(arrays, Values()))

    def _trace(
        self, variants: list[Variant], structure: Hashable, arrays: list[Any], runs: bool = True
    ) -> Variant:
        """`runs` says whether the arrays' values may serve to find a shape."""
        axes, examples = self._axes(structure, arrays), arrays if runs else None
        variant = Variant(self._function, structure, arrays, axes, examples, self._constants)
        variants[:] = [variant, *variants[: MAX_GRAPHS - 1]]
        return variant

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


def _native(array: kp.Array) -> kp.Array:
    """Arrays of other things than real numbers can only reach host calls, and go as they are."""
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
    values. Arrays that it captures are held by reference. Results are always new arrays.

    `varying` names axes whose sizes may change without a new trace, by parameter:
    `{"ids": {0: "batch", 1: "length"}}`. For a parameter that holds several arrays, such as `*xs`,
    one such dict serves them all, or a list or dict has one for each.
    """
    if function is None:
        return partial(JitFunction, varying=varying)
    return JitFunction(function, varying)
