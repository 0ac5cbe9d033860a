"""Branches and loops. Each body is a graph of its own, which sees the tensors round it.

A body is first traced without values. That is enough if it keeps all shapes certain. If not, the
node is run on the trace's example arguments, and the body gets a variant for each kind of shapes
that it meets. A later run that finds none to fit makes the whole function be traced again.
"""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

import numpy as np

import kernport as kp
from kernport.calls import ARRAY_TYPES
from kernport.dispatch import intercepting
from kernport.ownership import is_frozen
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
        self._untried: list[Variant] = []
        #: For each input, the axes that have been seen to change.
        self.varying: list[dict[int, str]] = [{} for _ in self.inputs]
        with suppress(NoValues, Exception):  # An error comes again if the body is ever run.
            self._add(self.inputs, None)

    def run(self, arrays: list[Any], sizes: Values, captured: Captured) -> tuple[Hashable, Any]:
        with suppress(Misfit):
            return self._run(self.variants, arrays, sizes, captured)
        if not self._open:
            raise Misfit
        self._add(self._generalized(arrays, sizes), arrays)
        return self._run(self.variants[:1], arrays, sizes, captured)

    def close(self) -> None:
        self._open = None

    def _run(self, variants: list[Variant], *arguments: Any) -> tuple[Hashable, Any]:
        while self._open and self._untried:
            variant = self._untried.pop()
            self._open[1].protect(variant.graph, variant.captured)
        variant, outputs, _ = run_any(variants, *arguments)
        return variant.result, outputs

    def _add(self, like: Sequence[Any], examples: list[Any] | None) -> None:
        assert self._open
        function, parent = self._open
        variant = Variant(function, self._structure, like, self.varying, examples, parent)
        self.variants.insert(0, variant)
        self._untried.append(variant)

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

    @abstractmethod
    def drive(self, given: list[Any], sizes: Values, captured: Captured) -> list[Any]: ...

    def add_open(self, name: str, tracer: Tracer, given: list[Any], known: Any) -> Any:
        frame = tracer.examples()
        tracer.check(given)
        with intercepting(None):
            results = self.drive([*map(frame.value, given)], frame.sizes, frame.arrays)
        out = tracer.add_open(name, self, self.close(given), results, known)
        return trees.rebuild(self.result, iter(out))

    def add_certain(self, name: str, tracer: Tracer, given: list[Any], like: Sequence[Any]) -> Any:
        out = [tracer.new(each.shape, each.dtype) for each in like]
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
            structure, outputs = self._parts[0].run(state, sizes, captured)
            # What a turn hands on as it came, such as a cache that it wrote to, stays in place.
            going, *changed = trees.rebuild(structure, iter(outputs))
            state = [old if new is None else new for old, new in zip(state, changed, strict=True)]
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
    if len(traced) < 2 or traced[0].result != traced[1].result:
        return node.add_open("if", tracer, [predicate], lambda at, axis: None)
    first, second = (each.results for each in traced)
    if all(map(_same_type, first, second)):
        node.result = traced[0].result
        return node.add_certain("if", tracer, [predicate], first)

    def known(at: int, axis: int) -> Any:
        left, right = first[at].shape, second[at].shape
        return left[axis] if len(left) == len(right) and same(left[axis], right[axis]) else None

    return node.add_open("if", tracer, [predicate], known)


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
        changed = [None if new is old else new for new, old in zip(results, given, strict=True)]
        return [_with_arrays(_truth(condition(following))), *changed]

    def keeps_shapes(variant: Variant) -> bool:
        _, *results = trees.rebuild(variant.result, iter(variant.results))
        pairs = zip(results, arrays, strict=True)
        return all(new is None or _same_type(new, old) for new, old in pairs)

    given = [_with_arrays(_truth(condition(state))), *arrays]
    part = _Body("body", turn, tuple(arrays), tracer)
    node = Loop(part)
    node.result = structure
    if any(map(keeps_shapes, part.variants)):
        return cast(State, node.add_certain("while", tracer, given, arrays))

    def known(at: int, axis: int) -> Any:
        return (
            None if axis in part.varying[at] or axis >= arrays[at].ndim else arrays[at].shape[axis]
        )

    return cast(State, node.add_open("while", tracer, given, known))


def _same_type(left: kp.Array, right: kp.Array) -> bool:
    return left.dtype == right.dtype and same(left.shape, right.shape)


def _truth(value: Any) -> Any:
    """An array of one element as one with no axes, and anything that cannot change as a bool."""
    if not isinstance(value, ARRAY_TYPES):
        return bool(value)
    if value.size != 1:
        raise kp.ShapeError(f"a condition must be one value, not shape {value.shape}")
    constant = isinstance(value, np.ndarray) and is_frozen(value)
    return bool(value) if constant else value.reshape(())


def _with_arrays(tree: Any) -> Any:
    def as_array(value: Any) -> Any:
        if type(value) is Size:
            return as_tensor(value)
        return np.array(value) if isinstance(value, int | float | np.generic) else value

    return trees.map_leaves(as_array, tree)


def _list_copied(value: Any) -> Any:
    return value.copy() if isinstance(value, TensorList) else value
