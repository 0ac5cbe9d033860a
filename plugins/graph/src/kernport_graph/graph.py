"""A graph: kernport calls whose arrays are views of symbolic buffers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

import kernport as kp
from kernport.dtypes import DType
from kernport.operations.ufuncs import store
from kernport.views import Shape, View, dense_strides
from kernport_graph.sizes import Scope, Values


class Source(NamedTuple):
    """`function(*sizes)` gives the contents of a buffer that depends on sizes alone."""

    function: Callable[..., Any]
    sizes: tuple[Any, ...]


@dataclass(eq=False)
class Buffer:
    """Memory that has a size, and as yet no place. No call writes one that has a source."""

    nbytes: int
    source: Source | None = None


class Tensor(View):
    """What a traced function sees in place of an array: a shape and a dtype, but no values.

    Its shape, strides and offset may hold `Size`s.
    """

    storage: Buffer

    @classmethod
    def new(cls, shape: Shape, dtype: DType, source: Source | None = None) -> "Tensor":
        buffer = Buffer(math.prod(shape) * dtype.itemsize, source)
        return cls(buffer, shape, dtype, dense_strides(shape, dtype.itemsize), 0)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, Tensor | np.ndarray) or not self.ndim:
            return super().__getitem__(key)
        rows = kp.gather_rows(self.reshape(self.shape[0], math.prod(self.shape[1:])), key)
        return rows.reshape(key.shape + self.shape[1:])

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        from kernport_graph.habits import FUNCTIONS

        return FUNCTIONS.get(function, function.__wrapped__)(*arguments, **options)

    def _other_ufunc(self, ufunc: np.ufunc, inputs: Sequence[Any], out: Any) -> Any:
        from kernport_graph.habits import apply_on_host

        return store(apply_on_host(ufunc, inputs), out)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise kp.InvalidArgument(
            f"{self!r} has no values while it is traced; a jitted function can pass it only to "
            "kernport's operations, host_call, cond and while_loop"
        )

    __array__ = __bool__ = __float__ = __index__ = _refuse


class Node(ABC):
    """A step that Python drives, such as a branch, a loop or a host function.

    It is the first argument of its call, whose `out` is a tuple of new tensors. Passes never meet
    one: they are given the operations between two nodes as a graph of their own.
    """

    #: The places among the call's arguments of the tensors that it writes to.
    updated: Sequence[int] = ()
    #: The captured arrays that it writes to.
    changing: Sequence[kp.Array] = ()
    #: The graphs that it runs, each with a title.
    bodies: Sequence[tuple[str, "Graph"]] = ()
    #: The sizes that its results decide, or None if their shapes are certain beforehand.
    scope: Scope | None = None

    @abstractmethod
    def run(self, arrays: list[Any], sizes: Values) -> list[Any]:
        """New, dense results for the call's other arguments."""


class Misfit(kp.ShapeError):
    """A run has met shapes that its trace is not right for."""

    def __init__(self, message: str = "a result's shape is not what it was in the trace") -> None:
        super().__init__(message)


@dataclass
class Graph:
    """Each call has an `out`. Arguments other than tensors are constants, held by reference."""

    inputs: list[Tensor]
    calls: list[kp.Call]
    outputs: list[Any]

    def written(self) -> set[Buffer]:
        return {buffer for call in self.calls for buffer in writes(call)}

    def changing(self) -> list[kp.Array]:
        """The captured arrays that it writes to."""
        nodes = filter(None, map(node_of, self.calls))
        outs = [call.out for call in self.calls if not isinstance(call.out, Tensor | tuple)]
        return outs + [array for node in nodes for array in node.changing]

    def __str__(self) -> str:
        from kernport_graph.printing import describe

        return describe(self)


def node_of(call: kp.Call) -> Node | None:
    """None for an operation of a backend."""
    return call.arguments[0] if isinstance(call.out, tuple) else None


def buffers(*values: Any) -> Iterator[Buffer]:
    return (value.storage for value in values if isinstance(value, Tensor))


def reads(call: kp.Call) -> list[Buffer]:
    """The buffers of its arguments. What a call leaves of `out`'s buffer, it does not read."""
    return [*buffers(*call.arguments)]


def writes(call: kp.Call) -> list[Buffer]:
    if node := node_of(call):
        return [*buffers(*(call.out or ()), *(call.arguments[at] for at in node.updated))]
    return [*buffers(call.out)]


def node_call(name: str, node: Node, arguments: Sequence[Any], out: Sequence[Tensor]) -> kp.Call:
    return kp.Call(name, (node, *arguments), (), np.dtype(object), tuple(out))
