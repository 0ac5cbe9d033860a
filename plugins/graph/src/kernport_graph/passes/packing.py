"""Constant matrices become `Weights`, and products that share an input become one product."""

from collections import defaultdict
from collections.abc import Hashable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

import kernport as kp
from kernport import Array
from kernport.dtypes import is_float
from kernport.ownership import frozen
from kernport_graph.passes.rewriter import Node, Rewriter
from kernport_graph.passes.weights import FORMATS, weights_of

_PRODUCTS = "linear", "gemm"


class _Layer(NamedTuple):
    """The arguments of `linear`."""

    x: Array
    w: Any
    bias: Array | None = None
    activation: kp.Expression | None = None
    residual: Array | None = None


def pack_weights(graph: Rewriter) -> None:
    graph.apply(_packed, *_PRODUCTS)


def _packed(graph: Rewriter, node: Node) -> Array | None:
    if (layer := _layer(graph, node)) is None or isinstance(layer.w, kp.Weights):
        return None
    weights = graph.constants.derive(weights_of, layer.w)
    return graph.emit("linear", layer._replace(w=weights), node.shape, node.dtype)


def _layer(graph: Rewriter, node: Node) -> _Layer | None:
    """A product by `Weights`, or by a matrix that could be such and give the same."""
    x, w, *rest = node.arguments
    if isinstance(w, kp.Weights):
        return _Layer(*node.arguments)
    if not graph.is_constant(w) or w.ndim != 2 or not w.size or w.dtype.name not in FORMATS:
        return None
    if node.operation == "gemm":  # Only bytes are left to it, which `linear` takes only packed.
        is_plain = rest[0] is None and rest[1] == 1 and x.dtype == w.dtype == np.int8
        return _Layer(x, w.T) if is_plain else None
    are_floats = is_float(x.dtype) and is_float(w.dtype) and node.dtype.itemsize <= 4
    return _Layer(*node.arguments) if are_floats else None


def share_products(graph: Rewriter) -> None:
    """As for queries, keys and values: x is prepared once, and the threads meet once."""
    families: defaultdict[Hashable, list[Node]] = defaultdict(list)
    for node in graph.nodes(*_PRODUCTS):
        if kinship := _kinship(graph, node):
            families[kinship].append(node)
    firsts = {family[0]: family for family in families.values() if len(family) > 1}
    shares: dict[Node, Array] = {}

    def share(graph: Rewriter, node: Node) -> Array | None:
        if family := firsts.get(node):
            layers = [layer for each in family if (layer := _layer(graph, each))]
            joined, widths = _joined(graph, layers, node), [each.shape[-1] for each in family]
            if graph.takes_work_from(family):
                return None
            for each, stop, width in zip(family, accumulate(widths), widths, strict=True):
                shares[each] = joined[..., stop - width : stop]
            return shares[node]
        # The first of the family may have been refused.
        return shares[node] if node in shares and graph.producer(shares[node]) else None

    graph.apply(share, *_PRODUCTS)


def _kinship(graph: Rewriter, node: Node) -> Hashable:
    if node.is_effect or graph.is_output(node.out) or (layer := _layer(graph, node)) is None:
        return None
    x, w, bias, activation, residual = layer
    if residual is not None or not graph.is_steady(x) or not w.shape[0]:
        return None
    if isinstance(w, kp.Weights):
        is_plain = bias is None and activation is None and is_float(x.dtype)
        return is_plain and (graph.key(x), node.dtype)
    has_known_bias = bias is None or graph.is_constant(bias)
    return has_known_bias and (graph.key(x), node.dtype, w.dtype, activation)


def _joined(graph: Rewriter, layers: list[_Layer], like: Node) -> Array:
    first, matrices = layers[0], [layer.w for layer in layers]
    shape = *like.shape[:-1], sum(w.shape[0] for w in matrices)
    if isinstance(first.w, kp.Weights):
        return graph.emit("shared_linear", (first.x, *matrices), shape, like.dtype)
    joined = first._replace(w=graph.constants.derive(weights_of, *matrices))
    if any(layer.bias is not None for layer in layers):
        biases = [np.zeros(len(each.w)) if each.bias is None else each.bias for each in layers]
        joined = joined._replace(bias=frozen(np.concatenate(biases, dtype=np.float32)))
    return graph.emit("linear", joined, shape, like.dtype)
