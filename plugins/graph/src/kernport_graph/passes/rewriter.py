"""A graph that knows who writes and reads each buffer, and lets a rule replace any call.

Calls may write to views, to arguments and to captured arrays. A buffer that one call fills and none
changes is *steady*, and rules see only through such buffers. Any other write is an *effect*, which
keeps its place, and across which no read of anything unsteady is moved.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

import kernport as kp
from kernport import Array
from kernport.arguments import is_dense, overlap
from kernport.backend import FALLBACK, OPERATIONS
from kernport.calls import ARRAY_TYPES
from kernport.dispatch import intercepting
from kernport.dtypes import DType
from kernport.ownership import is_frozen, owner_of
from kernport.routing import current_route, routed
from kernport.views import Shape
from kernport_graph.graph import Buffer, Graph, Tensor, buffers
from kernport_graph.passes.constants import Constants, argument_key
from kernport_graph.passes.views import (
    NoSuchView,
    broadcast_to,
    is_symbolic,
    is_whole,
    restrided,
    through,
)
from kernport_graph.printing import backend_of
from kernport_graph.sizes import same


@dataclass(eq=False)
class Node:
    """A call whose arguments may be replaced. `epoch` counts the effects up to its end."""

    operation: str
    arguments: list[Any]
    out: Array
    label: str = ""
    epoch: int = 0
    is_effect: bool = False
    is_dead: bool = False

    @property
    def shape(self) -> Shape:
        return self.out.shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> DType:
        return self.out.dtype  # type: ignore[no-any-return]

    @property
    def operands(self) -> list[Array]:
        return [x for x in self.arguments if isinstance(x, ARRAY_TYPES)]

    @property
    def call(self) -> kp.Call:
        arguments = tuple(self.arguments)
        return kp.Call(self.operation, arguments, self.shape, self.dtype, self.out, self.label)


#: Gives a node's result in another way, by views and new calls, or None to leave the node be.
Rule: TypeAlias = Callable[["Rewriter", Node], Array | None]


class Rewriter:
    """Calls that nobody reads from are dropped as they arise."""

    def __init__(self, graph: Graph, constants: Constants, device: kp.Device = kp.HOST) -> None:
        self.constants, self._route = constants, current_route().on(device)
        self.inputs, self.outputs = graph.inputs, graph.outputs
        self._nodes: list[Node] = []
        self._draft: list[Node] = []
        self._readers: defaultdict[Buffer, dict[tuple[Node, int], None]] = defaultdict(dict)
        self._writers: defaultdict[Buffer, list[Node]] = defaultdict(list)
        self._pinned = set(buffers(*graph.outputs))
        self._given = set(buffers(*graph.inputs))

        writes = Counter(buffers(*(call.out for call in graph.calls)))
        self._unsteady = {each for each in writes if writes[each] > 1 or each in self._given}
        captured = (call.out for call in graph.calls if isinstance(call.out, np.ndarray))
        self._changing = {id(owner_of(array)) for array in captured}
        epoch = 0
        for call in graph.calls:
            fills = is_whole(call.out) and call.operation != "scatter_rows"
            if not fills:
                self._unsteady.update(buffers(call.out))
            is_effect = not fills or not self._unsteady.isdisjoint(buffers(call.out))
            epoch += is_effect
            arguments = [*map(self._known, call.arguments)]
            node = Node(call.operation, arguments, call.out, call.label, epoch, is_effect)
            self._nodes.append(node)
            self._link(node)
        self._drop_unread(*self._writers)

    def nodes(self, *operations: str) -> Iterator[Node]:
        """In order: those of some operations, or all."""
        living = (node for node in self._nodes if not node.is_dead)
        return (node for node in living if not operations or node.operation in operations)

    def producer(self, x: Any, *operations: str) -> Node | None:
        """The call that fills the steady buffer that x views, if it is of these operations."""
        writers = self._writers.get(x.storage) if isinstance(x, Tensor) else None
        if not writers or x.storage in self._unsteady:
            return None
        node = writers[0]
        return node if not operations or node.operation in operations else None

    def readers(self, x: Tensor) -> Iterator[tuple[Node, Tensor]]:
        """Each view of x's buffer that is read, with the call that reads it."""
        return ((node, node.arguments[place]) for node, place in self._readers[x.storage])

    def is_output(self, x: Tensor) -> bool:
        return x.storage in self._pinned

    def absorbable(self, x: Any, reader: Node, *operations: str) -> Node | None:
        """The producer of x, if only this reader needs it, and could do its work instead."""
        node = self.producer(x, *operations)
        if node is None or self.is_output(x) or not self.can_move(node, reader):
            return None
        return node if all(each is reader for each, _ in self._readers[x.storage]) else None

    def can_move(self, node: Node, place: Node) -> bool:
        """Whether a call would read the same values in another's place."""
        return node.epoch == place.epoch or all(map(self.is_steady, node.operands))

    def is_steady(self, x: Array) -> bool:
        if not isinstance(x, Tensor):
            return self.is_constant(x)
        if (source := x.storage.source) and not source.sizes:  # A captured array in disguise.
            return self.is_constant(source.function())
        return x.storage not in self._unsteady

    def is_constant(self, x: Any) -> bool:
        """Whether it is an array whose values are known now, and for good."""
        if not isinstance(x, np.ndarray) or not is_frozen(x):
            return False
        return not self._changing or id(owner_of(x)) not in self._changing

    def key(self, argument: Any) -> Hashable:
        """Equal for two arguments if either would do in the other's place."""
        return argument_key(argument, self.is_constant(argument))

    def apply(self, rule: Rule, *operations: str) -> None:
        """Try a rule on each call of these operations, in order, and on those that it makes.

        A rule makes calls with kernport's functions, or with `emit`. They take the node's place.
        """
        wanted, pending, self._nodes = set(operations or OPERATIONS), self._nodes[::-1], []
        with intercepting(lambda call: self.emit(*call[:5])):
            while pending:
                if (node := pending.pop()).is_dead:
                    continue
                self._draft = []
                result = self._try(rule, node) if node.operation in wanted else None
                if result is not None and self._commit(node, result):
                    pending += reversed(self._draft)
                else:
                    self._nodes.append(node)

    def emit(
        self, operation: str, arguments: Any, shape: Shape, dtype: DType, out: Array | None = None
    ) -> Array:
        """Make a call, unchecked, from within a rule. It must fill a buffer of its own."""
        assert out is None
        self._draft.append(node := Node(operation, [*arguments], Tensor.new(shape, dtype)))
        return node.out

    def takes_work_from(self, nodes: Iterable[Node]) -> bool:
        """Whether a backend would lose any of these calls to one behind it, or to NumPy.

        That is, to the backend of a call that the current rule has made.
        """
        route = self._route
        with routed(route):
            made = [(backend_of(node.call), node.operation) for node in self._draft]
            if all(backend is route.first for backend, _ in made):
                return False
            return any(
                heir is FALLBACK or route.rank(owner, node.operation) <= route.rank(heir, operation)
                for node in nodes
                for owner in [backend_of(node.call)]
                for heir, operation in made
                if heir is not owner
            )

    def may_split(self, node: Node) -> bool:
        """Whether copies could do a call's work without taking it from its backend."""
        self._draft = [Node("copy", [x], x) for x in node.operands]
        return not self.takes_work_from([node])

    def relocate(self, node: Node, destination: Tensor) -> bool:
        """Let a call write to a part of a later buffer, if its readers can follow it there."""
        if not self._redirect(node, destination):
            return False
        node.out = destination
        self._unsteady.add(destination.storage)
        return True

    def _known(self, x: Any) -> Any:
        """A constant that was made a tensor for sizes to slice is an array again if none does."""
        source = x.storage.source if isinstance(x, Tensor) else None
        if source is None or source.sizes or is_symbolic(*x.shape, *x.strides, x.offset):
            return x
        array = source.function()
        return restrided(array, x.shape, x.strides, x.offset) if self.is_constant(array) else x

    def _try(self, rule: Rule, node: Node) -> Array | None:
        try:
            return None if 0 in node.shape else rule(self, node)
        except NoSuchView:
            return None

    def _commit(self, old: Node, result: Array) -> bool:
        if result.dtype != old.dtype:
            return False
        if self.takes_work_from(self._absorbed(old, result)):
            return False
        if not self._retarget(old, result) and not self._redirect(old, result):
            if old.is_effect or (old.operation == "copy" and not self._draft):
                return False
            self._draft.append(Node("copy", [result], old.out))
        for node in self._draft:
            node.is_effect = old.is_effect and node is self._draft[-1]
            node.epoch = old.epoch - old.is_effect + node.is_effect
            node.label = old.label
            self._link(node)
        if isinstance(old.out, Tensor):
            self._writers[old.out.storage].remove(old)
        self._drop_unread(*self._unlink(old), *buffers(*(node.out for node in self._draft)))
        return True

    def _absorbed(self, old: Node, result: Array) -> Iterator[Node]:
        """A call that is being replaced, and those that nothing would then read."""
        needed = {*buffers(result, *(x for node in self._draft for x in node.operands))}
        gone, pending = {old}, [old]
        while pending:
            yield (node := pending.pop())
            for x in node.operands:
                source = self.producer(x)
                if not source or source in gone or x.storage in needed or self.is_output(x):
                    continue
                if all(reader in gone for reader, _ in self.readers(x)):
                    gone.add(source)
                    pending.append(source)

    def _retarget(self, old: Node, result: Array) -> bool:
        """Let the last new call write where the old one did."""
        if not self._draft or not is_whole(result) or (old.is_effect and not is_dense(old.out)):
            return False
        last = self._draft[-1]
        if result.storage is not last.out.storage or not same(result.size, old.out.size):
            return False
        if last.operation != old.operation and any(overlap(x, old.out) for x in last.operands):
            return False
        last.out = old.out if same(last.shape, old.shape) else old.out.reshape(last.shape)
        return True

    def _redirect(self, old: Node, result: Array) -> bool:
        """Let the old call's readers read the result where it lies."""
        if old.is_effect or self.is_output(old.out):
            return False
        readers = self._readers[old.out.storage]
        if not self.is_steady(result) and any(node.epoch != old.epoch for node, _ in readers):
            return False
        try:
            views = [
                broadcast_to(through(x, old.out, result), x.shape) for _, x in self.readers(old.out)
            ]
        except NoSuchView:
            return False
        for (node, place), view in zip(readers, views, strict=True):
            node.arguments[place] = view
            if isinstance(result, Tensor):
                self._readers[result.storage][node, place] = None
        readers.clear()
        return True

    def _link(self, node: Node) -> None:
        for place, x in enumerate(node.arguments):
            if isinstance(x, Tensor):
                self._readers[x.storage][node, place] = None
        if isinstance(node.out, Tensor):
            self._writers[node.out.storage].append(node)

    def _unlink(self, node: Node) -> list[Buffer]:
        """Gives the buffers that have lost a reader."""
        node.is_dead = True
        for place, x in enumerate(node.arguments):
            if isinstance(x, Tensor):
                del self._readers[x.storage][node, place]
        return [*buffers(*node.arguments)]

    def _drop_unread(self, *suspects: Buffer) -> None:
        pending = list(suspects)
        while pending:
            buffer = pending.pop()
            if not (self._readers[buffer] or buffer in self._pinned or buffer in self._given):
                for node in self._writers.pop(buffer, ()):
                    pending += self._unlink(node)
