"""Convolution and pooling."""

import math
from dataclasses import replace

import numpy as np

from tests.plugins.onnx.generated import by_onnxruntime, by_reference, departs, generates

POOLS = "MaxPool", "AveragePool", "LpPool"
AUTO_PADS = [None, None, None, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def window(draw, rank, most_pad=None, auto_pads=AUTO_PADS):
    """The attributes that slide a window. Each pad is by default smaller than the window."""
    size = [draw.choice([1, 2, 3, 3, 4]) for _ in range(rank)]
    pads = [draw.integer(0, most_pad or n - 1) for n in size * 2]
    auto_pad = draw.choice(auto_pads)
    return size, {
        "strides": draw.maybe([draw.choice([1, 1, 2, 2, 3, 5]) for _ in size]),
        "dilations": draw.maybe([draw.integer(1, 3) for _ in size], 0.3 * draw.has("dilations")),
        "pads": draw.maybe(pads, 0.7 * (auto_pad in (None, "NOTSET"))),
        **({"auto_pad": auto_pad} if auto_pad else {}),
    }


def steps(size, attributes):
    """For each axis: the window's reach, its stride, and all of its padding."""
    strides, dilations = (np.array(attributes.get(x) or 1) for x in ("strides", "dilations"))
    pads = np.reshape(attributes.get("pads") or [0, 0], (2, -1)).sum(0)
    return np.broadcast_arrays((np.array(size) - 1) * dilations + 1, strides, pads)


def positions(lengths, size, attributes):
    reach, strides, pads = steps(size, attributes)
    return np.maximum((lengths + pads - reach) // strides + 1, 0).tolist()


def images(draw, rank, channels=None):
    """A shape."""
    batch, channels = draw.size(most=3), channels or draw.size(most=4)
    return batch, channels, *draw.shape(rank, least=1, most=[14, 11, 6][rank - 1])


def filters(draw, rank=None, **options):
    """The shapes of the images and of the filters, and the attributes."""
    rank, group = rank or draw.choice([1, 2, 2, 3]), draw.choice([1, 1, 2, 3])
    size, attributes = window(draw, rank, draw.choice([None, None, 4]), **options)
    channels, outputs = (draw.choice([1, 1, 2, 3, 17]) for _ in range(2))
    attributes |= {"group": draw.maybe(1) if group == 1 else group}
    attributes |= {"kernel_shape": draw.maybe(size)}
    return images(draw, rank, channels * group), (outputs * group, channels, *size), attributes


@generates("Conv")
def conv(draw):
    (x, w, attributes), dtype = filters(draw), draw.dtype()
    bias = draw.maybe(draw.array(w[:1], dtype))
    x, w = draw.array(x, dtype, -1, 1), draw.array(w, dtype, -1, 1)
    return draw.node(x, w, bias, **attributes)


def _size(node):
    return node["kernel_shape"] or node.inputs[1 + 2 * (node.operator == "QLinearConv")].shape[2:]


def _same_padding(node):
    """In all, for each axis. It is negative where the windows leave the last pixels out."""
    reach, strides, _ = steps(_size(node), node.attributes)
    return reach - (np.array(node.inputs[0].shape[2:]) - 1) % strides - 1


def _with_explicit_pads(node):
    total = np.maximum(_same_padding(node), 0) * (node["auto_pad"] != "VALID")
    ends = total // 2, total - total // 2
    pads = np.concatenate(ends if node["auto_pad"] == "SAME_UPPER" else ends[::-1])
    kept = {k: v for k, v in node.attributes.items() if k not in ("auto_pad", "ceil_mode")}
    return by_onnxruntime(replace(node, attributes=kept | {"pads": pads}))


@departs("MaxPool")
def window_of_padding(node):
    """A dilated window may meet no pixel. It then gives the lowest finite number."""
    return (np.array(node["dilations"] or 1) > node["X"].shape[2:]).any()


def _of_whole_windows(node):
    """With so much more padding that nothing overhangs."""
    if node["auto_pad"] not in (None, "NOTSET") or not (results := by_onnxruntime(node)):
        return None
    reach, strides, pads = steps(node["kernel_shape"], node.attributes)
    spans = (np.array(results[0].shape[2:]) - 1) * strides + reach
    before = np.array(node["pads"] or [0] * len(reach))[: len(reach)]
    after = np.maximum(spans - node["X"].shape[2:], pads) - before
    x = np.pad(node["X"], [(0, 0), (0, 0), *zip(before, after, strict=True)])
    kept = {k: v for k, v in node.attributes.items() if k not in ("pads", "ceil_mode")}
    return by_onnxruntime(replace(node, inputs=[x], attributes=kept))


@departs("AveragePool", right=_of_whole_windows)
def dilated_overhang(node):
    """It does not count what a dilated window overhangs, as ONNX's own cases do."""
    is_same = (node["auto_pad"] or "").startswith("SAME")
    return node["count_include_pad"] and max(node["dilations"] or [1]) > 1 and not is_same


@departs("Conv", "ConvInteger", "QLinearConv", *POOLS, right=_with_explicit_pads)
def same_padding(node):
    """It crops where the stride exceeds the window, and in pooling forgets the dilations."""
    is_odd = node["dilations"] or _same_padding(node).min() < 0
    return (node["auto_pad"] or "").startswith("SAME") and is_odd


@departs(*POOLS, right=_with_explicit_pads)
def valid_padding(node):
    """It rounds up with VALID too, where the spec's two formulas give the same size."""
    return node["auto_pad"] == "VALID" and node["ceil_mode"]


@generates("ConvTranspose")
def conv_transpose(draw):
    (x, w, attributes), dtype = filters(draw), draw.dtype()
    group, size = attributes["group"] or 1, w[2:]
    reach, strides, _ = steps(size, attributes)
    extra = draw.maybe([draw.integer(0, stride - 1) for stride in strides], 0.4)
    if draw.chance(0.2):
        x = *x[:2], *(draw.size(1, fixed=True) for _ in size)
        whole = strides * (np.array(x[2:]) - 1) + reach + np.array(extra or 0)
        attributes["output_shape"] = [max(int(n) - draw.integer(-1, 4), 1) for n in whole]
    weight = draw.array((x[1], w[0] // group, *size), dtype, -1, 1)
    bias = draw.maybe(draw.array(w[:1], dtype))
    return draw.node(draw.array(x, dtype, -1, 1), weight, bias, output_padding=extra, **attributes)


def _with_output_shape(node):
    shape = np.array(node["X"].shape[2:]) * node["strides"]
    return by_onnxruntime(replace(node, attributes=node.attributes | {"output_shape": shape}))


@departs("ConvTranspose", right=_with_output_shape)
def short_same_output(node):
    """With SAME, its output is short of `input * stride` where the stride exceeds the window."""
    reach, strides, _ = steps(_size(node), node.attributes)
    is_same = (node["auto_pad"] or "").startswith("SAME") and not node["output_shape"]
    return is_same and (strides > reach).any()


def _bytes(draw, shape, dtype):
    return draw.integers(shape, np.iinfo(dtype).min, np.iinfo(dtype).max, dtype)


@generates("ConvInteger", "QLinearConv")
def integer_conv(draw):
    shape, w, attributes = filters(draw)
    first, second, each = draw.dtype("T1"), draw.dtype("T2"), draw.choice([(), w[:1]])
    # Without VNNI, onnxruntime saturates pairs of products of full bytes.
    x, w = _bytes(draw, shape, first), _bytes(draw, w, second) // second.type(2)
    x_zero, w_zero = _bytes(draw, (), first), _bytes(draw, each, second) // second.type(2)
    if draw.operator == "ConvInteger":
        return draw.node(x, w, draw.maybe(x_zero), draw.maybe(w_zero), **attributes)
    x_scale, y_scale = draw.array((), low=0.01, high=0.1), draw.array((), low=0.2, high=2)
    weights = w, draw.array(each, low=0.01, high=0.1), w_zero
    bias = draw.maybe(draw.integers(w.shape[:1], -9000, 9000, np.int32))
    results = y_scale, _bytes(draw, (), first)
    return draw.node(x, x_scale, x_zero, *weights, *results, bias, off_by=1, **attributes)


@generates("DeformConv")
def deformable_conv(draw):
    (x, w, attributes), dtype = filters(draw, 2, auto_pads=[None]), draw.dtype()
    groups = draw.choice([1, attributes["group"] or 1, x[1]])
    count, pixels = groups * math.prod(w[2:]), positions(x[2:], w[2:], attributes)
    return draw.node(
        draw.array(x, dtype, -1, 1),
        draw.array(w, dtype, -1, 1),
        draw.array((x[0], 2 * count, *pixels), dtype, -3, 3),
        draw.maybe(draw.array(w[:1], dtype)),
        draw.maybe(draw.array((x[0], count, *pixels), dtype, 0, 1)),
        offset_group=groups,
        slack=4,
        **attributes,
    )


@generates("Col2Im")
def columns_to_image(draw):
    rank = draw.integer(1, 3)
    size, attributes = window(draw, rank, 3, [None])
    batch, channels, *lengths = np.maximum(images(draw, rank), 1)
    lengths = np.maximum(lengths, steps(size, attributes)[0])
    shape = batch, channels * math.prod(size), math.prod(positions(lengths, size, attributes))
    x = draw.array(shape, draw.dtype(), -0.5, 0.5)
    return draw.node(x, np.array(lengths), np.array(size), **attributes)


@departs("Col2Im", right=by_reference)
def columns_of_other_ranks(node):
    """Unless there are two axes, it misplaces blocks that are dilated or unevenly padded."""
    before, after = np.reshape(node["pads"] or [0, 0], (2, -1))
    return len(node["block_shape"]) != 2 and (node["dilations"] or (before != after).any())


@generates(*POOLS)
def pool(draw):
    rank, is_max = draw.choice([1, 2, 2, 3]), draw.operator == "MaxPool"
    size, attributes = window(draw, rank)
    attributes |= {
        "MaxPool": {
            "storage_order": draw.flag(),
            "outputs": 1 + (draw.chance() and draw.opset >= 8),
        },
        "AveragePool": {"count_include_pad": draw.flag()},
        "LpPool": {"p": draw.choice([None, 1, 2, 3])},
    }[draw.operator]
    x = draw.array(images(draw, rank), draw.dtype(), *(-128, 255) * is_max)
    return draw.node(x, kernel_shape=size, ceil_mode=draw.flag(), **attributes)


@generates("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(draw):
    order = {"p": draw.choice([None, 1, 2, 3])} if draw.has("p") else {}
    return draw.node(draw.array(images(draw, draw.integer(1, 3)), draw.dtype()), **order)


@generates("MaxUnpool")
def unpool(draw):
    rank = draw.integer(1, 3)
    size, attributes = window(draw, rank, auto_pads=[None])
    del attributes["dilations"]
    x = draw.array(images(draw, rank), draw.dtype("T1"))
    reach, strides, pads = steps(size, attributes)
    shape = np.array([*x.shape[:2], *(np.array(x.shape[2:]) - 1) * strides + reach - pads])
    asked = draw.maybe(np.add(shape, [0, 0, *(draw.integer(0, 2) for _ in size)]), 0.4)
    places = draw.integers(x.shape, 0, (shape if asked is None else asked).prod() - 1)
    return draw.node(x, places, asked, kernel_shape=size, **attributes)


@generates("DepthToSpace", "SpaceToDepth")
def blocks(draw):
    size, shape = draw.integer(1, 3), np.array(draw.shape(4, most=3))
    shape *= [1, size * size, 1, 1] if draw.operator == "DepthToSpace" else [1, 1, size, size]
    mode = draw.choice([None, "DCR", "CRD"])
    return draw.node(draw.array((*shape,), draw.dtype()), blocksize=size, mode=mode)
