"""An elementwise call seen as the last step of the call that makes one of its operands."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from kernport import Array, Expression
from kernport_graph.passes.formulas import with_numbers
from kernport_graph.passes.rewriter import Node, Rewriter
from kernport_graph.passes.views import NoSuchView, broadcast_to, is_whole, reshaped, restrided
from kernport_graph.sizes import same


class Tail(NamedTuple):
    """`node` gives `expression(head's result, *others)`. The others broadcast to that result."""

    head: Node
    node: Node
    expression: Expression
    others: list[Array]

    def vectors(self, axis: int) -> list[Array] | None:
        """The other operands as vectors, if each varies along this axis alone."""
        vectors = [along(x, axis, self.head.shape) for x in self.others]
        return None if any(x is None for x in vectors) else vectors

    def emit(self, graph: Rewriter, operation: str, *arguments: Any) -> Array:
        """A call that does the work of both."""
        result = graph.emit(operation, arguments, self.head.shape, self.head.dtype)
        return result if same(result.shape, self.node.shape) else result.reshape(self.node.shape)


def absorb_tail(
    graph: Rewriter, node: Node, rule: Callable[[Rewriter, Tail], Array | None], *operations: str
) -> Array | None:
    """Try a rule on each operand that is the whole result, maybe reshaped, of these operations."""
    if not any(graph.absorbable(x, node, *operations) for x in node.operands):
        return None
    if (formula := with_numbers(graph, node)) is None:
        return None
    for place, x in enumerate(formula.operands):
        head = graph.absorbable(x, node, *operations)
        if (
            head is None
            or x.dtype != node.dtype
            or not same(x.shape, node.shape)
            or not is_whole(x)
        ):
            continue
        rest = [each for each in formula.operands if each is not x]
        if any(each.dtype != x.dtype or graph.producer(each) is head for each in rest):
            continue
        numbers = [*range(1, place + 1), 0, *range(place + 1, len(formula.operands))]
        expression = formula.expression(*map(Expression.input, numbers))
        with suppress(NoSuchView):
            others = [reshaped(each, node.shape, head.shape) for each in rest]
            if (result := rule(graph, Tail(head, node, expression, others))) is not None:
                return result
    return None


def along(x: Array, axis: int, shape: tuple[int, ...]) -> Array | None:
    """x as a vector, if it varies along this axis alone when it is broadcast to the shape."""
    x, axis = reshaped(x, shape, shape), axis % len(shape)
    axes = enumerate(zip(x.shape, x.strides, strict=True))
    if not all(at == axis or same(size, 1) or same(stride, 0) for at, (size, stride) in axes):
        return None
    return broadcast_to(restrided(x, [x.shape[axis]], [x.strides[axis]]), (shape[axis],))
