"""Operators that rescale by statistics."""

import numpy as np

from tests.plugins.onnx.generated import departs, generates


def _epsilon(draw):
    return draw.choice([None, 1e-3, 0.5])


@generates("BatchNormalization")
def batch_norm(draw):
    dtype, channels = draw.dtype(), draw.size(1)
    x = draw.array((draw.size(), channels, *draw.shape(most_rank=3)), dtype)
    vectors = [draw.array([channels], dtype, low) for low in (-4, -4, -4, 0.1)]
    trains = draw.has("training_mode") and draw.chance(0.4)
    return draw.node(
        x,
        *vectors,
        epsilon=0.1 if trains else _epsilon(draw),
        momentum=0.75,
        training_mode=int(trains) or None,
        outputs=3 if trains else 1,
    )


@generates("InstanceNormalization", "GroupNormalization")
def group_norm(draw):
    dtype, groups = draw.dtype(), draw.integer(1, 3)
    channels = groups * draw.size(1, 3)
    x = draw.array((draw.size(), channels, *draw.shape(least_rank=1, most_rank=3)), dtype)
    options = {"num_groups": groups} if draw.has("num_groups") else {}
    vectors = (draw.array([channels], dtype) for _ in range(2))
    slack = 1e5 if dtype == np.float64 else 10  # onnxruntime's statistics are float32.
    # It also takes the variance from the mean square, and a small epsilon would show that.
    epsilon = 0.1 if options and x.size < 20 * groups * len(x) else _epsilon(draw)
    return draw.node(x, *vectors, epsilon=epsilon, slack=slack, **options)


@departs("InstanceNormalization")
def empty_instances(node):
    """It crashes."""
    return 0 in node.inputs[0].shape[2:]


@generates("LayerNormalization", "RMSNormalization")
def layer_norm(draw):
    x = draw.array(draw.shape(least_rank=1), draw.dtype())
    axis = draw.maybe(draw.axis(x.ndim))
    shape = draw.broadcastable(x.shape[draw.choice([0, *[-1 if axis is None else axis] * 3]) :])
    vectors, outputs = [draw.array(shape, x.dtype)], 1
    if draw.has("B"):
        vectors.append(draw.maybe(draw.array(shape, x.dtype)))
        outputs = draw.choice([1, 1, 2, 3, [True, False, True]])
    slack = 1e4 if x.dtype == np.float64 else 10  # The default epsilon is a float32.
    return draw.node(x, *vectors, axis=axis, epsilon=_epsilon(draw), outputs=outputs, slack=slack)


@generates("LpNormalization")
def lp_norm(draw):
    x = draw.array(draw.shape(least_rank=1), draw.dtype(), edges=[0])
    return draw.node(x, axis=draw.maybe(draw.axis(x.ndim)), p=draw.choice([None, 1, 2]))


@generates("MeanVarianceNormalization")
def standardize(draw):
    x = draw.array(draw.shape(least_rank=1), draw.dtype())
    return draw.node(x, axes=draw.maybe(draw.axes(x.ndim), 1 - (x.ndim == 4) / 2), slack=10)


def _standardized(node):
    x, axes = node["X"].astype(float), tuple(node["axes"] or (0, 2, 3))
    centred = x - x.mean(axes, keepdims=True)
    return [(centred / (x.std(axes, keepdims=True) + 1e-9)).astype(node["X"].dtype)]


@departs("MeanVarianceNormalization", right=_standardized)
def no_variance(node):
    """It leaves out the epsilon, and gives NaN."""
    return (node["X"].astype(float).std(tuple(node["axes"] or (0, 2, 3))) == 0).any()


@generates("LRN")
def local_response_norm(draw):
    return draw.node(
        draw.array(draw.shape(draw.choice([3, 4, 4, 4, 5])), draw.dtype()),
        size=draw.integer(1, 7),
        alpha=draw.maybe(draw.uniform(0.01, 2)),
        beta=draw.maybe(draw.uniform(0.1, 2)),
        bias=draw.maybe(draw.uniform(0.5, 2)),
    )
