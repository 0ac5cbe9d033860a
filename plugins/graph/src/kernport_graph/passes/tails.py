"""An elementwise call seen as the last step of the call that makes one of its operands."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from kernport import Array, Expression
from kernport_graph.passes.formulas import with_numbers
from kernport_graph.passes.rewriter import Node, Rewriter
from kernport_graph.passes.views import broadcast_to, is_whole, reshaped, restrided


class Tail(NamedTuple):
    """`node` gives `expression(head's result, *others)`. The others have the head's shape."""

    head: Node
    node: Node
    expression: Expression
    others: list[Array]

    def vector(self, axis: int) -> Array | None:
        """The one other operand as a vector, if it varies along this axis alone."""
        return along(self.others[0], axis) if len(self.others) == 1 else None

    def emit(self, graph: Rewriter, operation: str, *arguments: Any) -> Array:
        """A call that does the work of both."""
        result = graph.emit(operation, arguments, self.head.shape, self.head.dtype)
        return reshaped(result, self.node.shape)


def tails(graph: Rewriter, node: Node, *operations: str) -> Iterator[Tail]:
    """One for each operand that is the whole result, perhaps reshaped, of such an operation."""
    if not any(graph.producer(x, *operations) for x in node.operands):
        return
    if (formula := with_numbers(graph, node)) is None:
        return
    for place, x in enumerate(formula.operands):
        head = graph.absorbable(x, node, *operations)
        if head is None or not is_whole(x) or x.shape != node.shape or x.dtype != node.dtype:
            continue
        rest = [each for each in formula.operands if each is not x]
        if any(each.dtype != x.dtype or graph.producer(each) is head for each in rest):
            continue
        others = [reshaped(broadcast_to(each, node.shape), head.shape) for each in rest]
        if all(each is not None for each in others):
            numbers = [*range(1, place + 1), 0, *range(place + 1, len(formula.operands))]
            yield Tail(head, node, formula.expression(*map(Expression.input, numbers)), others)


def along(x: Array, axis: int) -> Array | None:
    """x as a vector, if it varies along this axis alone."""
    axis %= x.ndim
    axes = enumerate(zip(x.shape, x.strides, strict=True))
    if any(at != axis and stride != 0 and size != 1 for at, (size, stride) in axes):
        return None
    return restrided(x, (x.shape[axis],), (x.strides[axis],))
