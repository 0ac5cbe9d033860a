"""Operators that move elements without looking at them, and those that make tensors of sizes."""

import math

import numpy as np

from tests.plugins.onnx.generated import departs, generates
from tests.plugins.onnx.generated.schemas import code_of


def anything(draw, constraint="T", **shape):
    return draw.array(draw.shape(**shape), draw.dtype(constraint), edges=True)


def with_size(shape, axis, size):
    return tuple(size if at == axis % len(shape) else each for at, each in enumerate(shape))


@generates("Identity", "Size")
def whole(draw):
    return draw.node(anything(draw, draw.schema.inputs[0].type_str))


@generates("Shape")
def shape(draw):
    start, end = (draw.maybe(draw.integer(-6, 6)) for _ in range(2))
    return draw.node(anything(draw), start=start, end=end)


@generates("Transpose")
def transpose(draw):
    x = anything(draw, most_rank=5)
    return draw.node(x, perm=draw.maybe(draw.permutation(x.ndim) or None))


@generates("Reshape")
def reshape(draw):
    x, allow_zero = anything(draw), draw.flag()
    sizes = [x.shape[at] for at in draw.permutation(x.ndim)] if draw.chance() else [*x.shape]
    start, stop = sorted(draw.integer(0, x.ndim) for _ in range(2))
    sizes[start:stop] = [math.prod(sizes[start:stop])]
    if draw.chance() and not (allow_zero and x.size == 0):
        sizes[draw.integer(0, len(sizes) - 1)] = -1
    if draw.chance(0.3) and not allow_zero:
        sizes[0] = 0
    return draw.node(x, shape=[] if x.size == 1 and draw.chance() else sizes, allowzero=allow_zero)


@generates("Flatten")
def flatten(draw):
    x = anything(draw)
    return draw.node(x, axis=draw.maybe(draw.choice([draw.axis(x.ndim), x.ndim])))


@generates("Squeeze")
def squeeze(draw):
    sizes = [*draw.shape(most_rank=5)]
    for axis in (axes := draw.axes(len(sizes), draw.integer(0, len(sizes)))):
        sizes[axis] = 1
    return draw.node(draw.array(sizes, draw.dtype()), axes=draw.maybe(axes))


@departs("Squeeze", right=lambda node: node.inputs[:1])
def squeeze_of_no_axes(node):
    """It takes an empty list for none given, and squeezes all. Shape inference squeezes none."""
    return node["axes"] is not None and len(node["axes"]) == 0


@generates("Unsqueeze")
def unsqueeze(draw):
    x, count = anything(draw), draw.integer(0, 3)
    return draw.node(x, axes=draw.axes(x.ndim + count, count))


@generates("Expand")
def expand(draw):
    sizes = draw.shape()
    x = draw.array(draw.broadcastable(sizes), draw.dtype())
    return draw.node(x, shape=draw.broadcastable(sizes))


@generates("Tile")
def tile(draw):
    x = anything(draw, most=4)
    return draw.node(x, repeats=[draw.size(0, 3) for _ in x.shape])


@generates("Concat")
def concat(draw):
    sizes, dtype = draw.shape(least_rank=1), draw.dtype()
    axis, count = draw.axis(len(sizes)), draw.integer(1, 4)
    parts = (draw.array(with_size(sizes, axis, draw.size()), dtype) for _ in range(count))
    return draw.node(*parts, axis=axis)


@generates("Split")
def split(draw):
    sizes, count = draw.shape(least_rank=1), draw.integer(1, 4)
    axis = draw.maybe(draw.axis(len(sizes)))
    if draw.chance():
        parts = [draw.size(fixed="split" in draw.schema.attributes) for _ in range(count)]
        length, options = sum(parts), {"split": parts}
    else:
        length = draw.size(0, 12) if draw.has("num_outputs") else count * draw.size()
        options = {"num_outputs": count}
    x = draw.array(with_size(sizes, axis or 0, length), draw.dtype())
    return draw.node(x, outputs=count, axis=axis, **options)


@generates("Slice")
def take_slice(draw):
    x = anything(draw, least_rank=1)
    dtype = draw.dtype("Tind") if draw.opset >= 10 else np.int64
    axes, limits = draw.axes(x.ndim), np.iinfo(dtype)
    far = [limits.min, limits.min + 1, limits.max, limits.max - 1, 100, -100, -1, 0]
    starts, ends = (draw.array(len(axes), dtype, -8, 8, far) for _ in range(2))
    steps = [draw.choice([1, 1, -1, -1, 2, -2, 3, -5, limits.max, -limits.max]) for _ in axes]
    axes, steps = (draw.maybe(np.array(each, dtype)) for each in (axes, steps))
    return draw.node(x, starts=starts, ends=ends, axes=axes, steps=steps)


@generates("Pad")
def pad(draw):
    x = anything(draw, least_rank=1)
    mode = draw.maybe(draw.choice(["constant", "reflect", "edge", "wrap"][: 3 + (draw.opset > 18)]))
    axes = draw.maybe(draw.axes(x.ndim), 0.5) if draw.has("axes") else None
    least = draw.choice([0, 0, -3])
    pads = [draw.choice([0, draw.integer(least, 7)]) for _ in range(2 * len(axes or x.shape))]
    return draw.node(
        x,
        pads=pads,
        mode=mode,
        value=draw.maybe(draw.uniform(-4, 4)),
        constant_value=draw.maybe(draw.array(draw.choice([(), (), (1,)]), x.dtype, edges=True)),
        axes=axes and np.array(axes, draw.choice([np.int32, np.int64])),
    )


def padded_by_numpy(node):
    x, pads = node.inputs[0], np.reshape(node["pads"], (2, -1))
    widths = np.zeros((x.ndim, 2), int)
    widths[slice(None) if node["axes"] is None else node["axes"]] = pads.T
    value = node["constant_value"] if node.opset >= 11 else node["value"]
    if (x.shape + widths.sum(1) < 0).any():
        return None
    return [np.full(x.shape + widths.sum(1), 0 if value is None else value, x.dtype)]


@departs("Pad", right=padded_by_numpy)
def crop_of_nothing(node):
    """It gets the shape wrong where it both crops and pads an empty tensor."""
    is_constant = node["mode"] in (None, "constant")
    return is_constant and node.inputs[0].size == 0 and min(node["pads"]) < 0


@generates("Constant")
def constant(draw):
    rng, dtype = draw.varying(0), draw.dtype(kinds="fiub")
    high = 2 if dtype.name == "int2" else 4
    values = {
        "value": rng.uniform(0, high, rng.integers(0, 4, rng.integers(3))).astype(dtype),
        "value_float": draw.uniform(-4, 4),
        "value_floats": rng.normal(size=rng.integers(4)),
        "value_int": draw.choice([0, -1, 2**63 - 1]),
        "value_ints": rng.integers(-9, 9, rng.integers(4)),
        "value_string": draw.choice(["", "é a"]),
        "value_strings": ["é", "", "a b"][: rng.integers(4)],
    }
    name = draw.choice([*filter(draw.has, values)])
    return draw.node(**{name: values[name]})


@generates("ConstantOfShape")
def constant_of_shape(draw):
    value = draw.maybe(draw.array((1,), draw.dtype("T2"), edges=True))
    return draw.node(np.int64(draw.shape()), value=value)


@generates("EyeLike")
def eye_like(draw):
    x, dtype = anything(draw, "T1", rank=2), code_of(draw.dtype("T2"))
    return draw.node(x, dtype=draw.maybe(dtype), k=draw.maybe(draw.integer(-7, 7)))


@generates("Range")
def count(draw):
    dtype = draw.dtype()
    start, limit = (draw.array((), dtype, -20, 20) for _ in range(2))
    delta = draw.choice([1, 1, -1, 2, -3, 7] + [0.1, -0.3, 0.5, 1 / 3] * (dtype.kind != "i"))
    return draw.node(start, limit, np.array(delta, dtype), slack=20)
