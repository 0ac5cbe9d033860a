"""Copies that a view makes needless."""

from kernport import Array
from kernport_graph.passes.rewriter import Node, Rewriter
from kernport_graph.passes.views import has_dense_rows, is_whole, through
from kernport_graph.sizes import same


def read_through_copies(graph: Rewriter) -> None:
    """Operations take any strides, so the readers of a copy can often read its source."""
    graph.apply(_source, "copy", "concat")


def _source(graph: Rewriter, node: Node) -> Array | None:
    parts = [x for x in node.operands if 0 not in x.shape]
    if len(parts) != 1 or node.is_effect:
        return None
    source, views = parts[0], [view for _, view in graph.readers(node.out)]
    if len(views) > 1:  # Each reader would gather the rows anew.
        found = (through(view, node.out, source) for view in views)
        if not all(map(has_dense_rows, found)):
            return None
    return source


def write_through_copies(graph: Rewriter) -> None:
    """A result that is only copied somewhere is written there in the first place."""
    graph.apply(_producer_again, "copy")


def _producer_again(graph: Rewriter, node: Node) -> Array | None:
    (x,) = node.arguments
    producer = graph.absorbable(x, node)
    if producer is None or not is_whole(x) or not same(x.shape, node.shape):
        return None
    result = graph.emit(producer.operation, producer.arguments, producer.shape, producer.dtype)
    return result.reshape(node.shape)
