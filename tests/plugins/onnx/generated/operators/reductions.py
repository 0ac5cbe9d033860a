"""Operators that reduce or scan an axis."""

import numpy as np

from tests.plugins.onnx.generated import departs, generates
from tests.plugins.onnx.generated.drawing import edges_of, kind_of

INFINITIES = [np.inf, -np.inf]


def ordered(draw, **shape):
    """The spec does not say where NaN lies in an order."""
    dtype = draw.dtype()
    edges = kind_of(dtype) in "fiu" and [x for x in edges_of(dtype) if x == x]
    return draw.array(draw.shape(**shape), dtype, edges=edges)


def reduction(draw, x, slack=1):
    axes = draw.maybe(draw.axes(x.ndim, draw.integer(0, x.ndim)))
    options = {"noop_with_empty_axes": draw.flag()}
    return draw.node(x, axes=axes, keepdims=draw.flag(), slack=slack, **options)


@generates("ReduceMax", "ReduceMin")
def extreme(draw):
    return reduction(draw, ordered(draw))


@generates("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare")
def total(draw):
    dtype = draw.dtype()
    edges = [np.nan, *INFINITIES] if kind_of(dtype) == "f" else [1000, 0]
    return reduction(draw, draw.array(draw.shape(), dtype, edges=edges), slack=10)


@departs("ReduceMean", "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
def mean_of_nothing(node):
    """The spec leaves it undefined. onnxruntime gives 0, and the reference NaN."""
    return node.inputs[0].size == 0 and node["reduction"] in (None, "mean")


@generates("ReduceLogSum")
def log_sum(draw):
    return reduction(draw, draw.array(draw.shape(), draw.dtype(), 1, 9))


@generates("ReduceLogSumExp")
def log_sum_exp(draw):
    dtype = draw.dtype()
    edges = [1000, -1000, *INFINITIES * (kind_of(dtype) == "f")]
    return reduction(draw, draw.array(draw.shape(), dtype, edges=edges))


def log_sum_exp_by_numpy(node):
    x, axes = node.inputs[0], tuple(() if node["axes"] is None else node["axes"])
    axes = axes if axes or node["noop_with_empty_axes"] else tuple(range(x.ndim))
    y = x.astype(float)
    for axis in axes:
        y = np.logaddexp.reduce(y, axis, keepdims=True)
    y = np.asarray(y.squeeze(axes) if node["keepdims"] == 0 else y)
    return [y.astype(x.dtype)] if kind_of(x.dtype) == "f" or np.isfinite(y).all() else None


@departs("ReduceLogSumExp", right=log_sum_exp_by_numpy)
def log_sum_exp_in_the_inputs_type(node):
    """It truncates each power of an integer, and lets powers overflow in opset 28."""
    return kind_of(node.inputs[0].dtype) != "f" or node.opset >= 28


@departs("ReduceLogSumExp", right=log_sum_exp_by_numpy)
def log_sum_exp_beside_an_infinity(node):
    """It may lose the peak, so that -1000 beside -inf gives -inf."""
    return np.isneginf(node.inputs[0].astype(float)).any()


@generates("ReduceProd")
def product(draw):
    return reduction(draw, factors(draw, draw.shape(most=4)), slack=5)


def factors(draw, shape):
    """Few enough are far from 1 that no order of multiplying them overflows."""
    x = draw.array(shape, draw.dtype(), -3, 3)
    rng = draw.varying()
    x[np.asarray(rng.random(shape) * x.size > 8)] = 1
    return x


@generates("CumSum", "CumProd")
def running(draw):
    shape = draw.shape(least_rank=1)
    x = draw.array(shape, draw.dtype()) if draw.operator == "CumSum" else factors(draw, shape)
    if kind_of(x.dtype) == "f" and x.size and draw.chance(0.3):
        x.flat[draw.integers((), 0, x.size - 1)] = draw.choice([np.nan, np.inf, 0])
    axis = np.array(draw.axis(x.ndim), draw.dtype("T2"))
    return draw.node(x, axis, exclusive=draw.flag(), reverse=draw.flag(), slack=5)


@generates("ArgMax", "ArgMin")
def arg_extreme(draw):
    x = ordered(draw, least_rank=1)
    axis = draw.maybe(draw.axis(x.ndim))
    return draw.node(x, axis=axis, keepdims=draw.flag(), select_last_index=draw.flag())


@generates("TopK")
def top_k(draw):
    x = ordered(draw, least_rank=1)
    axis = draw.maybe(draw.axis(x.ndim))
    k = draw.integer(0, x.shape[-1 if axis is None else axis])
    return draw.node(x, k=k, K=[k], axis=axis, largest=draw.flag(), sorted=draw.maybe(1), outputs=2)


@generates("Softmax", "LogSoftmax")
def softmax(draw):
    x = draw.array(draw.shape(least_rank=1), draw.dtype(), edges=[-np.inf, 1000, -1000])
    return draw.node(x, axis=draw.maybe(draw.axis(x.ndim)), slack=3)


@generates("Hardmax")
def hardmax(draw):
    x = ordered(draw, least_rank=1)
    return draw.node(x, axis=draw.maybe(draw.axis(x.ndim)))


@generates("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def loss(draw):
    batch, classes, rest = draw.size(), draw.size(1), draw.shape(most_rank=2)
    x = draw.array((batch, classes, *rest), draw.dtype())
    labels = draw.integers((batch, *rest), 0, classes - 1, draw.dtype("Tind"))
    if (ignored := draw.maybe(draw.choice([-100, -1, 0, 1, 9]), 0.5)) is not None:
        labels[draw.array(labels.shape, bool)] = ignored
    return draw.node(
        x,
        labels,
        draw.maybe(draw.array((classes,), x.dtype, 0.1, 2)),
        ignore_index=ignored,
        reduction=draw.choice([None, "none", "sum", "mean"]),
        outputs=draw.integer(1, draw.schema.max_output),
        slack=10,
    )
