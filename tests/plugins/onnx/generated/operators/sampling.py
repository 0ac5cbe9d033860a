"""Operators that resample images, and those of object detectors."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np

from tests.plugins.onnx.generated import by_onnxruntime, by_reference, departs, generates

HALF = Fraction(1, 2)
SCALES = [1 / 3, 0.25, 0.5, 0.6, 2 / 3, 0.7, 0.9, 1, 1.05, 1.2, 4 / 3, 1.5, 1.7, 2, 2, 2.5, 3]
COORDINATES = [None, "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = [None, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


@generates("Resize", "Upsample")
def resize(draw):
    is_old = draw.opset < 11
    mode = draw.choice([None, "nearest", "linear", "linear", *["cubic"] * 2 * (not is_old)])
    filters = mode in ("linear", "cubic")
    layouts = [(2, [0, 1]), (4, [2, 3]), (4, [2, 3]), (4, [1, 2]), (3, [0, 1, 2]), (5, [2, 3, 4])]
    rank, moved = draw.choice(layouts + [(1, [0]), (3, [2]), (4, [0, 1, 2, 3])] * (not filters))
    shape = [draw.size(1, 12) if at in moved else draw.size(most=3) for at in range(rank)]
    x = draw.array(shape, draw.dtype("T1" if not is_old else "T"), -60, 60)
    factors = [each for each in SCALES if each >= 1 or draw.operator == "Resize"]
    axes = [moved[at] - rank * draw.chance(0.3) for at in draw.permutation(len(moved))]
    axes = draw.maybe(axes, 0.4 * draw.has("axes"))
    listed = [at % rank for at in axes or range(rank)]
    scales = np.float32([draw.choice(factors) if at in moved else 1 for at in listed])
    options = {"mode": mode, "slack": 20 * filters, "off_by": int(filters)}
    if is_old:
        return draw.node(x, scales=scales, **options)

    others = ["half_pixel_symmetric"] * (draw.opset >= 19) + ["tf_crop_and_resize"]
    others += ["tf_half_pixel_for_nn"] * (draw.opset < 13 and not filters)
    coordinates, nothing = draw.choice(COORDINATES + others), np.float32([])
    roi = nothing if draw.opset < 13 else None
    if coordinates == "tf_crop_and_resize":
        ends = [(draw.integer(-2, 4) / 8, draw.integer(4, 10) / 8) for _ in listed]
        roi = np.float32([x if at in moved else (0, 1) for at, x in zip(listed, ends, strict=True)])
        roi, options["extrapolation_value"] = roi.T.ravel(), draw.maybe(7.0)
    sizes = None
    if draw.chance():
        sizes = np.array([draw.size(1, 20) if at in moved else shape[at] for at in listed])
        scales = nothing if draw.opset < 13 else None
        policy = draw.choice([None, "stretch", "not_larger", "not_smaller"])
        options["keep_aspect_ratio_policy"] = policy if axes or len(moved) == rank else None
    antialias = draw.maybe(1, 0.4 * filters * draw.has("antialias"))
    return draw.node(
        x,
        roi,
        scales,
        sizes,
        antialias=antialias,
        axes=axes,
        coordinate_transformation_mode=coordinates,
        cubic_coeff_a=draw.choice([None, -0.5]),
        exclude_outside=draw.maybe(1, 0.5 * (mode == "cubic" or bool(antialias))),
        nearest_mode=draw.choice(ROUNDINGS),
        **options,
    )


def _axes(node):
    return [at % node["X"].ndim for at in node["axes"] or range(node["X"].ndim)]


def _by_peer(node):
    """With its axes counted from the front, and in floats where it would interpolate integers."""
    x, attributes = node["X"], node.attributes | ({"axes": _axes(node)} if node["axes"] else {})
    if x.dtype.kind == "f" or node["mode"] in (None, "nearest"):
        return by_onnxruntime(replace(node, attributes=attributes))
    results = _by_peer(replace(node, inputs=[x.astype(np.float32), *node.inputs[1:]]))
    limits = np.iinfo(x.dtype)
    return results and [np.rint(results[0]).clip(limits.min, limits.max).astype(x.dtype)]


def _exact_sources(node):
    """For each axis that sizes resize, where its new pixels lie, in fractions."""
    lengths = [node["X"].shape[at] for at in _axes(node)]
    scales = [Fraction(int(n), max(old, 1)) for n, old in zip(node["sizes"], lengths, strict=True)]
    if policy := {"not_larger": min, "not_smaller": max}.get(node["keep_aspect_ratio_policy"]):
        scales = [policy(scales)] * len(scales)
    for at, old, scale in zip(_axes(node), lengths, scales, strict=True):
        new = int(scale * old + HALF)
        places, listed = np.arange(new).astype(object), _axes(node).index(at)
        match node["coordinate_transformation_mode"]:
            case "asymmetric":
                yield at, places / scale
            case "tf_half_pixel_for_nn":
                yield at, (places + HALF) / scale if scale != 1 else places
            case "half_pixel_symmetric" if new:
                yield at, old * HALF * (1 - new / (scale * old)) + (places + HALF) / scale - HALF
            case "pytorch_half_pixel" if new == 1:
                yield at, places
            case "align_corners":
                yield at, places * Fraction(old - 1, max(new - 1, 1))
            case "tf_crop_and_resize":
                start, end = map(Fraction, node["roi"].reshape(2, -1)[:, listed].tolist())
                shares = places * Fraction(1, new - 1) if new > 1 else places + HALF
                yield at, (start + shares * (end - start)) * (old - 1)
            case _:
                yield at, (places + HALF) / scale - HALF


def _exactly_nearest(node):
    rounded = {
        "floor": math.floor,
        "ceil": math.ceil,
        "round_prefer_ceil": lambda x: math.floor(x + HALF),
    }.get(node["nearest_mode"], lambda x: math.ceil(x - HALF))
    x = node["X"]
    for at, places in _exact_sources(node):
        last = x.shape[at] - 1
        x = x.take(np.array([*map(rounded, places)], int), at, mode="clip")
        if node["coordinate_transformation_mode"] == "tf_crop_and_resize":
            np.moveaxis(x, at, 0)[(places < 0) | (places > last)] = node["extrapolation_value"] or 0
    return [x]


@departs("Resize", right=_exactly_nearest)
def nearest_on_a_boundary(node):
    """It rounds the ratio of the sizes to float32, and can then miss a boundary: 14 to 2."""
    if node["mode"] not in (None, "nearest") or node["sizes"] is None or not node["X"].size:
        return False
    return any(x and x % HALF == 0 for _, places in _exact_sources(node) for x in places)


def _scales(node):
    return () if node["scales"] is None else node["scales"]


@departs("Resize")
def symmetric_boundary(node):
    """Its offset has rounding errors, by which the middle pixel can miss a boundary."""
    is_symmetric = node["coordinate_transformation_mode"] == "half_pixel_symmetric"
    return (
        is_symmetric and node["mode"] in (None, "nearest") and any(x % 0.25 for x in _scales(node))
    )


@departs("Resize")
def cubic_with_channels_last(node):
    """Only in this layout does it pass over an axis whose scale leaves its size as it is."""
    x, scales = node["X"], dict(zip(_axes(node), _scales(node), strict=False))
    is_idle = any(s != 1 and int(s * x.shape[at]) == x.shape[at] for at, s in scales.items())
    return node["mode"] == "cubic" and x.ndim == 4 and scales.get(1, 1) != 1 and is_idle


def _by_reference(node):
    """Unless that mistakes the size, as it does for 0.7 of 10."""
    results, peer = by_reference(node), _by_peer(node)
    return results if peer and results[0].shape == peer[0].shape else None


@departs("Resize", right=_by_reference)
def filtered_crop_with_channels_last(node):
    """In this layout alone, it puts the extrapolation value in the wrong places."""
    is_crop = node["coordinate_transformation_mode"] == "tf_crop_and_resize"
    is_filtered = node["mode"] == "cubic" or node["antialias"]
    if not (is_crop and is_filtered and node["X"].ndim == 4 and node["X"].size):
        return False
    return (results := _by_peer(node)) and results[0].shape[1] != node["X"].shape[1]


@departs("Resize", right=_by_reference)
def crop_to_the_same_size(node):
    """It does not crop an axis that keeps its size."""
    if node["coordinate_transformation_mode"] != "tf_crop_and_resize":
        return False
    old, results = node["X"].shape, _by_peer(node)
    crops = zip(_axes(node), node["roi"].reshape(2, -1).T.tolist(), strict=True)
    return results and any(results[0].shape[at] == old[at] and x != [0, 1] for at, x in crops)


@departs("Resize", right=_by_peer)
def negative_axes_and_integers(node):
    """It keeps no aspect ratio for negative axes, and clips and rounds integers between axes."""
    is_filtered = node["mode"] == "cubic" or node["antialias"]
    return min(node["axes"] or [0]) < 0 or (node["X"].dtype.kind != "f" and is_filtered)


@generates("GridSample")
def grid_sample(draw):
    rank, dtype = draw.choice([2, 2, 3 if draw.opset >= 20 else 2]), draw.dtype("T1")
    names = ["linear", "cubic"] if draw.opset >= 20 else ["bilinear", "bicubic"]
    batch, reach = draw.size(most=3), draw.choice([1, 1.5, 6])
    x = draw.array((batch, draw.size(most=3), *draw.shape(rank, least=1, most=5)), dtype, -1, 1)
    return draw.node(
        x,
        draw.array((batch, *draw.shape(rank, most=4), rank), dtype, -reach, reach),
        mode=draw.choice([None, "nearest", *names]),
        padding_mode=draw.choice([None, "zeros", "border", "reflection"]),
        align_corners=draw.flag(),
        slack=4,
    )


@generates("AffineGrid")
def affine_grid(draw):
    rank, batch = draw.integer(2, 3), draw.size(most=3)
    theta = draw.array((batch, rank, rank + 1), draw.dtype("T1"))
    size = np.array([batch, 2, *draw.shape(rank, least=1)])
    return draw.node(theta, size, align_corners=draw.flag())


@departs("AffineGrid")
def lone_corner(node):
    """For float16 it takes the function body, which divides by zero here."""
    return node["theta"].dtype == np.float16 and node["align_corners"] and 1 in node["size"][2:]


@generates("CenterCropPad")
def center_crop_pad(draw):
    x = draw.array(draw.shape(least_rank=1), draw.dtype("T"))
    axes = draw.maybe(draw.axes(x.ndim))
    shape = np.array(draw.shape(len(axes or x.shape), most=8), draw.dtype("Tind"))
    return draw.node(x, shape, axes=axes)


def _regions(draw, dtype):
    """Images, boxes of which some lie outside or are turned over, and the image of each."""
    x = draw.array((draw.size(1, 3), draw.size(1, 4), draw.size(1, 12), draw.size(1, 12)), dtype)
    count = draw.size()
    starts, sizes = draw.array((count, 2), dtype, -3, 10), draw.array((count, 2), dtype, -1, 12)
    return x, np.hstack([starts, starts + sizes]), draw.integers([count], 0, len(x) - 1)


@generates("RoiAlign")
def roi_align(draw):
    return draw.node(
        *_regions(draw, draw.dtype("T1")),
        coordinate_transformation_mode=draw.choice([None, "half_pixel", "output_half_pixel"]),
        mode=draw.choice([None, "avg", "max"]),
        output_height=draw.maybe(draw.integer(1, 4)),
        output_width=draw.maybe(draw.integer(1, 4)),
        sampling_ratio=draw.maybe(draw.integer(0, 3)),
        spatial_scale=draw.choice([None, 0.25, 0.7, 2]),
    )


@generates("MaxRoiPool")
def roi_pool(draw):
    x, boxes, images = _regions(draw, draw.dtype())
    return draw.node(
        x,
        np.column_stack([images, boxes]).astype(x.dtype),
        pooled_shape=[draw.integer(1, 7), draw.integer(1, 4)],
        spatial_scale=draw.choice([None, 0.25, 0.7, 2]),
    )


@generates("NonMaxSuppression")
def non_max_suppression(draw):
    batch, count, shape = draw.size(most=3), draw.size(most=30), draw.choice([(), (1,)])
    return draw.node(
        draw.array((batch, count, 4), low=draw.choice([-1, 0])),
        draw.array((batch, draw.size(most=3), count)),
        draw.maybe(draw.integers(shape, 0, 12), 0.9),
        draw.maybe(draw.array(shape, low=0, high=1)),
        draw.maybe(draw.array(shape)),
        center_point_box=draw.flag(),
    )
