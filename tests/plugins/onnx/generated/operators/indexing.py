"""Operators that pick elements by their places, or put them there."""

import numpy as np

from tests.plugins.onnx.generated import departs, generates
from tests.plugins.onnx.generated.operators.reductions import ordered
from tests.plugins.onnx.generated.operators.reshaping import anything, with_size


def places(draw, shape, size, dtype=np.int64):
    return draw.integers(shape, -np.array(size) * (draw.opset >= 11), np.array(size) - 1, dtype)


@generates("Gather")
def gather(draw):
    x = anything(draw, least_rank=1)
    axis = draw.maybe(draw.axis(x.ndim))
    indices = places(draw, draw.shape(most_rank=2), x.shape[axis or 0], draw.dtype("Tind"))
    return draw.node(x, indices, axis=axis)


def taken_by_numpy(node):
    x, axis = node["data"], node["axis"] or 0
    return [np.array(x.take(node["indices"], axis), object)] if x.size else None


@departs("Gather", right=taken_by_numpy)
def gather_of_rows_of_strings(node):
    """It copies only the first string of each row."""
    return node["data"].dtype == object and node["data"].ndim > 1


def along_axis(draw):
    x = anything(draw, least_rank=1)
    axis = draw.maybe(draw.axis(x.ndim))
    sizes = [draw.choice([size, size, draw.size(0, size)]) for size in x.shape]
    shape = with_size(sizes, axis or 0, draw.size())
    return x, places(draw, shape, x.shape[axis or 0], draw.dtype("Tind")), axis


@generates("GatherElements")
def gather_elements(draw):
    x, indices, axis = along_axis(draw)
    return draw.node(x, indices, axis=axis)


def reduction_of(draw):
    known = ["none", "add", "mul", "max", "min"][: 5 if draw.opset >= 18 else 3]
    return draw.maybe(draw.choice(known)) if draw.has("reduction") else None


@generates("Scatter", "ScatterElements")
def scatter_elements(draw):
    """The spec leaves open which of several updates to one place wins. The last does."""
    x, indices, axis = along_axis(draw)
    options = {"reduction": kind} if (kind := reduction_of(draw)) else {}
    x, updates = (draw.array(each.shape, x.dtype, -2, 2) for each in (x, indices))
    return draw.node(x, indices, updates, axis=axis, slack=5, **options)


@generates("GatherND")
def gather_nd(draw):
    x = anything(draw, least_rank=1)
    batch = draw.integer(0, x.ndim - 1) if draw.has("batch_dims") else 0
    depth = draw.integer(1, x.ndim - batch)
    shape = *x.shape[:batch], *draw.shape(most_rank=2), depth
    indices = places(draw, shape, x.shape[batch : batch + depth])
    return draw.node(x, indices, batch_dims=batch or draw.maybe(0))


@generates("ScatterND")
def scatter_nd(draw):
    x = draw.array(draw.shape(least_rank=1), draw.dtype(), -2, 2)
    depth, outer = draw.integer(1, x.ndim), draw.shape(most_rank=2, most=3)
    indices = places(draw, (*outer, depth), x.shape[:depth])
    updates = draw.array((*outer, *x.shape[depth:]), x.dtype, -1, 1)
    return draw.node(x, indices, updates, reduction=reduction_of(draw), slack=5)


@departs("GatherND", "ScatterND")
def index_into_an_empty_axis(node):
    """It takes any, though all are out of range."""
    first = node["batch_dims"] or 0
    return node["indices"].size and 0 in node["data"].shape[first:][: node["indices"].shape[-1]]


@generates("TensorScatter")
def tensor_scatter(draw):
    cache = anything(draw, least_rank=2)
    axis = draw.integer(1, cache.ndim - 1) - cache.ndim * draw.chance()
    mode, room = draw.choice([None, "linear", "circular"]), cache.shape[axis]
    length = draw.size(0, room)
    update = draw.array(with_size(cache.shape, axis, length), cache.dtype)
    starts = draw.integers(cache.shape[:1], 0, 3 * room if mode == "circular" else room - length)
    axis = draw.maybe(axis) if axis == -2 else axis
    return draw.node(cache, update, draw.maybe(starts), axis=axis, mode=mode)


@generates("Compress")
def compress(draw):
    x = anything(draw, least_rank=1)
    axis = draw.maybe(draw.axis(x.ndim))
    length = x.size if axis is None else x.shape[axis]
    return draw.node(x, draw.array(draw.choice([length, draw.size(0, length)]), bool), axis=axis)


@generates("NonZero")
def nonzero(draw):
    return draw.node(anything(draw))


@departs("NonZero", right=lambda node: [np.zeros((0, int(node["X"] != 0)), np.int64)])
def nonzero_of_a_scalar(node):
    """It gives one row, where the spec asks for none."""
    return node["X"].ndim == 0


@generates("Unique")
def unique(draw):
    x = ordered(draw, least_rank=1, most=4)
    outputs = [True, *(draw.chance(0.8) for _ in range(draw.integer(0, 3)))]
    return draw.node(x, axis=draw.maybe(draw.axis(x.ndim)), sorted=draw.flag(), outputs=outputs)


@departs("Unique")
def unique_of_empty_slices(node):
    """It aborts."""
    return node["axis"] is not None and node["X"].size == 0


@generates("OneHot")
def one_hot(draw):
    depth, dtype = draw.size(1), draw.dtype("T1")
    indices = draw.array(draw.shape(most_rank=3), dtype, -9 * (draw.opset >= 11), 9)
    return draw.node(
        indices,
        np.full(draw.choice([(), (1,)]), depth, draw.dtype("T2")),
        draw.array(2, draw.dtype("T3"), edges=True),
        axis=draw.maybe(draw.axis(indices.ndim + 1)),
    )


@generates("ReverseSequence")
def reverse_sequence(draw):
    x, batch = anything(draw, least_rank=2), draw.integer(0, 1)
    lengths = draw.integers(x.shape[batch], 0, x.shape[1 - batch])
    options = {} if batch and draw.chance() else {"batch_axis": batch, "time_axis": 1 - batch}
    return draw.node(x, lengths, **options)


@generates("Trilu")
def triangle(draw):
    k = draw.array((), np.int64, -7, 7, edges=[2**40, -(2**40)])
    return draw.node(anything(draw, least_rank=2), draw.maybe(k), upper=draw.flag())
