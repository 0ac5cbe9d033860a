"""Calls on constants and symbolic sizes alone, such as a causal mask's, run once for each size."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import kernport as kp
from kernport.backend import FALLBACK
from kernport_graph.binding import Binder, Constants, symbols_of
from kernport_graph.graph import Buffer, Source, Tensor, buffers
from kernport_graph.passes.rewriter import Node, Rewriter
from kernport_graph.sizes import Size, Symbol, Values

#: NumPy runs them, so only those that cost little more than a look at their results.
_CHEAP = "copy", "concat", "elementwise", "gather_rows", "gather_along"
_MAX_CALLS = 32


def fold_shapes(graph: Rewriter) -> None:
    costs: dict[Buffer, int] = {}

    def from_sizes(graph: Rewriter, node: Node) -> kp.Array | None:
        if node.is_effect or graph.is_output(node.out):
            return None
        if not all(_is_known(graph, x) for x in node.operands):
            return None
        cost = 1 + sum(costs.get(buffer, 0) for buffer in set(buffers(*node.operands)))
        symbols = [*symbols_of(*node.arguments, node.out)]
        if cost > _MAX_CALLS or not symbols:
            return None
        sizes = tuple(Size(frozenset({((symbol,), 1)})) for symbol in symbols)
        source = Source(partial(_run, node.call, symbols), sizes)
        result = Tensor.new(node.shape, node.dtype, source)
        costs[result.storage] = cost
        return result

    graph.apply(from_sizes, *_CHEAP)


def _is_known(graph: Rewriter, x: kp.Array) -> bool:
    return graph.is_steady(x) and (not isinstance(x, Tensor) or x.storage.source is not None)


def _run(call: kp.Call, symbols: Sequence[Symbol], *values: int) -> Any:
    sizes = Values(zip(symbols, values, strict=True))
    arguments = map(Binder(Constants(kp.HOST, []), sizes, {}).value, call.arguments)
    out = np.empty(sizes.all(call.shape), call.dtype)
    if out.size:
        getattr(FALLBACK, call.operation)(*arguments, out=out)
    return out
