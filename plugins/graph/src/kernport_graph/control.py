"""Branches and loops. Each body is a graph of its own, which sees the tensors round it.

A body is first traced without values. That is enough if it keeps all shapes certain. If not, the
node is run on the trace's example arguments, and the body gets a variant for each kind of shapes
that it meets. A later run that finds none to fit makes the whole function be traced again.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

import kernport as kp
from kernport.calls import ARRAY_TYPES
from kernport.dispatch import intercepting
from kernport_graph import trees
from kernport_graph.derived import as_tensor
from kernport_graph.graph import Buffer, Graph, Misfit, Node, Tensor
from kernport_graph.lists import TensorList
from kernport_graph.sizes import Size, Values, same
from kernport_graph.tracing import NoValues, Tracer, current_tracer
from kernport_graph.variants import Variant, run_any

State = TypeVar("State")
Captured = Mapping[Buffer, kp.Array]


class _Body:
    """The variants of one function. It can make more only while its parent is being traced."""

    def __init__(self, title: str, function: Callable[..., Any], tree: Any, parent: Tracer) -> None:
        self.title, self.variants = title, list[Variant]()
        self.inputs: list[Any] = []
        self._structure = trees.flatten((tree, {}), self.inputs)
        self._open: tuple[Callable[..., Any], Tracer] | None = function, parent
        #: For each input, the axes that have been seen to change.
        self.varying: list[dict[int, str]] = [{} for _ in self.inputs]
        with suppress(NoValues, Exception):  # An error comes again if the body is ever run.
            self._add(self.inputs, None)

    def run(self, arrays: list[Any], sizes: Values, captured: Captured) -> tuple[Hashable, Any]:
        try:
            self._protect()
            variant, outputs, _ = run_any(self.variants, arrays, sizes, captured)
        except Misfit:
            if not self._open:
                raise
            self._add(self._generalized(arrays, sizes), arrays)
            self._protect()
            variant, outputs, _ = run_any(self.variants, arrays, sizes, captured)
        return variant.result, outputs

    def close(self) -> None:
        self._open = None

    def _add(self, like: Sequence[Any], examples: list[Any] | None) -> None:
        assert self._open
        function, parent = self._open
        variant = Variant(function, self._structure, like, self.varying, examples, parent)
        self.variants.insert(0, variant)
        self._unprotected = variant

    def _protect(self) -> None:
        if self._open and (variant := vars(self).pop("_unprotected", None)):
            self._open[1].protect(variant.graph, len(variant.captured))

    def _generalized(self, arrays: list[Any], sizes: Values) -> list[Any]:
        """Tensors like these arrays, which keep the inputs' sizes where those have not changed."""
        like = []
        for at, (first, array) in enumerate(zip(self.inputs, arrays, strict=True)):
            if first.ndim != array.ndim or first.dtype != array.dtype:
                raise kp.ShapeError(
                    f"a loop's state began with {first.dtype} {first.shape} "
                    f"and cannot become {array.dtype} {array.shape}"
                )
            for axis, size in enumerate(sizes.all(first.shape)):
                if size != array.shape[axis]:
                    self.varying[at][axis] = f"state{at}_{axis}"
            pairs = enumerate(zip(first.shape, array.shape, strict=True))
            shape = tuple(new if axis in self.varying[at] else old for axis, (old, new) in pairs)
            like.append(Tensor.new(shape, array.dtype))
        return like


class _Control(Node):
    """Its arguments are a truth value, the state if it has one, and what the bodies capture."""

    def __init__(self, *parts: _Body) -> None:
        self._parts = parts
        self._captured: list[Buffer] = []
        self.result: Hashable = None

    def close(self, given: list[Any]) -> list[Any]:
        """Trace no more, and give the arguments of the call."""
        variants = [(body.title, each) for body in self._parts for each in body.variants]
        captured = {x.storage: x for _, variant in variants for x in variant.captured}
        self._captured = [*captured]
        self.bodies = [(title, variant.graph) for title, variant in variants]
        together = Graph([], [call for _, graph in self.bodies for call in graph.calls], [])
        written, self.changing = together.written(), together.changing()
        self.updated = [at for at, x in enumerate(captured, 1 + len(given)) if x in written]
        for body in self._parts:
            body.close()
        return [*given, *captured.values()]

    def run(self, arrays: list[Any], sizes: Values) -> list[Any]:
        split = len(arrays) - len(self._captured)
        captured = dict(zip(self._captured, arrays[split:], strict=True))
        return self.drive(arrays[:split], sizes, captured)

    def drive(self, given: list[Any], sizes: Values, captured: Captured) -> list[Any]:
        raise NotImplementedError

    def add_open(self, name: str, tracer: Tracer, given: list[Any], known: Any) -> Any:
        frame = tracer.examples()
        tracer.check(given)
        with intercepting(None):
            results = self.drive([*map(frame.value, given)], frame.sizes, frame.arrays)
        out = tracer.add_open(name, self, self.close(given), results, known)
        return trees.rebuild(self.result, iter(out))

    def add_certain(self, name: str, tracer: Tracer, given: list[Any], like: Sequence[Any]) -> Any:
        out = [tracer.new(shape, dtype) for shape, dtype in like]
        tracer.add(name, self, self.close(given), out)
        return trees.rebuild(self.result, iter(out))


class Cond(_Control):
    def drive(self, given: list[Any], sizes: Values, captured: Captured) -> list[Any]:
        structure, outputs = self._parts[not given[0]].run([], sizes, captured)
        if self.result not in (None, structure):
            raise Misfit
        self.result = structure
        return list(outputs)


class Loop(_Control):
    def drive(self, given: list[Any], sizes: Values, captured: Captured) -> list[Any]:
        going, *state = given
        state = [array.copy() for array in state]
        while going:
            _, (going, *state) = self._parts[0].run(state, sizes, captured)
        return state


def cond(
    predicate: Any, then: Callable[..., Any], otherwise: Callable[..., Any], *operands: Any
) -> Any:
    """`then(*operands) if predicate else otherwise(*operands)`, decided anew in each run.

    The results may differ in shape. Numbers among them become arrays with no axes.
    """

    def branch(function: Callable[..., Any]) -> Callable[[], Any]:
        return lambda: _with_arrays(function(*trees.map_leaves(_list_copied, operands)))

    predicate, tracer = _truth(predicate), current_tracer()
    if tracer is None or not isinstance(predicate, ARRAY_TYPES):
        return branch(then if predicate else otherwise)()
    parts = _Body("then", branch(then), (), tracer), _Body("else", branch(otherwise), (), tracer)
    node, traced = Cond(*parts), [each for body in parts for each in body.variants]
    alike = len(traced) == 2 and traced[0].result == traced[1].result
    alike = alike and traced[0].dtypes == traced[1].dtypes

    def known(at: int, axis: int) -> Any:
        if not alike or len(traced[0].shapes[at]) != len(traced[1].shapes[at]):
            return None
        first, second = (each.shapes[at][axis] for each in traced)
        return first if same(first, second) else None

    if not alike or not same(*(tuple(each.shapes) for each in traced)):
        return node.add_open("if", tracer, [predicate], known)
    node.result = traced[0].result
    like = [*zip(traced[0].shapes, traced[0].dtypes, strict=True)]
    return node.add_certain("if", tracer, [predicate], like)


def while_loop(
    condition: Callable[[State], Any], body: Callable[[State], State], state: State
) -> State:
    """`while condition(state): state = body(state)`, on a copy of the state.

    The state is arrays, numbers and `TensorList`s, nested in tuples, lists and dicts. Its shapes
    may change from turn to turn, but not its structure, dtypes or numbers of axes.
    """
    state = _with_arrays(state)
    if (tracer := current_tracer()) is None:
        state = trees.map_leaves(lambda x: x.copy() if hasattr(x, "copy") else x, state)
        while _truth(condition(state)):
            state = _with_arrays(body(state))
        return state
    arrays: list[Any] = []
    structure = trees.flatten(state, arrays)

    def turn(*given: Any) -> list[Any]:
        following, results = _with_arrays(body(trees.rebuild(structure, iter(given)))), list[Any]()
        if trees.flatten(following, results) != structure:
            raise kp.InvalidArgument("a loop's body must return a state of the same structure")
        return [_with_arrays(_truth(condition(following))), *results]

    going = _with_arrays(_truth(condition(state)))
    part = _Body("body", turn, tuple(arrays), tracer)
    node, like = Loop(part), [(array.shape, array.dtype) for array in arrays]
    node.result = structure
    for variant in part.variants:
        shapes, dtypes = tuple(variant.shapes[1:]), variant.dtypes[1:]
        if same(shapes, tuple(x.shape for x in arrays)) and dtypes == [x.dtype for x in arrays]:
            return node.add_certain("while", tracer, [going, *arrays], like)  # type: ignore[no-any-return]
    return node.add_open("while", tracer, [going, *arrays], lambda at, axis: None)  # type: ignore[no-any-return]


def _truth(value: Any) -> Any:
    """An array of one element as one with no axes, and anything that cannot change as a bool."""
    if not isinstance(value, ARRAY_TYPES):
        return bool(value)
    if value.size != 1:
        raise kp.ShapeError(f"a condition must be one value, not shape {value.shape}")
    constant = isinstance(value, np.ndarray) and not value.flags.writeable
    return bool(value) if constant else value.reshape(())


def _with_arrays(tree: Any) -> Any:
    def as_array(value: Any) -> Any:
        if type(value) is Size:
            return as_tensor(value)
        return np.array(value) if isinstance(value, int | float | np.generic) else value

    return trees.map_leaves(as_array, tree)


def _list_copied(value: Any) -> Any:
    return value.copy() if isinstance(value, TensorList) else value
