"""Lists of tensors whose length a loop or a branch decides."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Self

import numpy as np

import kernport as kp
from kernport.arguments import as_array
from kernport_graph.graph import Tensor
from kernport_graph.habits import stack
from kernport_graph.host import host_call
from kernport_graph.tracing import current_tracer
from kernport_graph.trees import Packed


class TensorList(Packed):
    """Copies of arrays, in order. It can be part of a loop's state, or a branch's result.

    Passed to `cond`, `while_loop` or a jitted function it is a copy, so return it to keep what was
    appended there.
    """

    def __init__(self, items: Iterable[Any] = ()) -> None:
        # The items that came across the edge of a graph, as a chain of pairs in an array of one
        # object: a loop then appends in constant time.
        self._earlier: Any = _box(None)
        self._recent: list[Any] = []
        self._tracer = current_tracer()
        for item in items:
            self.append(item)

    def append(self, item: Any) -> None:
        if current_tracer() is not self._tracer:
            raise kp.InvalidArgument(
                "a list from outside cannot be appended to here; pass it in, and return it"
            )
        self._recent.append(as_array("an item", item).copy())

    def copy(self) -> Self:
        result = type(self)()
        result._earlier, result._recent = self._earlier, self._recent[:]
        return result

    def concatenate(self, axis: int = 0) -> kp.Array:
        """The items joined along one of their axes."""
        return self._join("concatenate", axis)

    def stack(self, axis: int = 0) -> kp.Array:
        """The items joined along a new axis."""
        return self._join("stack", axis)

    def items(self) -> list[Any]:
        if isinstance(self._earlier, Tensor):
            raise kp.InvalidArgument("this list's length is not known while it is traced")
        earlier, link = [], self._earlier[()]
        while link:
            link, items = link
            earlier += reversed(items)
        return earlier[::-1] + self._recent

    def __len__(self) -> int:
        return len(self.items())

    def pack(self) -> Any:
        if not self._recent:
            return self._earlier
        return host_call(_link, self._earlier, *self._recent, name="append", returns=((), object))

    @classmethod
    def unpack(cls, array: Any) -> Self:
        result = cls()
        result._earlier = array
        return result

    def _join(self, how: str, axis: int) -> kp.Array:
        if isinstance(self._earlier, Tensor):
            return host_call(partial(TensorList._join, how=how, axis=axis), self, name=how)
        if not (items := self.items()):
            raise kp.InvalidArgument(f"an empty list has nothing to {how}")
        if current_tracer() is None and all(type(item) is np.ndarray for item in items):
            with suppress(ValueError, TypeError):  # It is quicker for many; ours name the fault.
                return getattr(np, how)(items, axis)
        return stack(items, axis) if how == "stack" else kp.concat(items, axis)


def _link(earlier: Any, *items: Any) -> Any:
    return _box((earlier[()], [item.copy() for item in items]))


def _box(value: Any) -> Any:
    box = np.empty((), object)
    box[()] = value
    box.flags.writeable = False
    return box
