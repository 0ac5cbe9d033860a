"""Operators that draw random numbers. Only shapes, dtypes and distributions can agree."""

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from tests.plugins.onnx.generated import departs, generates
from tests.plugins.onnx.generated.comparison import assert_same
from tests.plugins.onnx.generated.schemas import code_of

MANY = 4000


def alike(found, wanted):
    """Each row is a sample. By Kolmogorov and Smirnov, one in 1e12 true pairs would fail."""
    assert_same(*([np.zeros_like(x) for x in each] for each in (found, wanted)))
    if found[0].shape[-1:] != (MANY,):
        return
    for rows in zip(
        *(np.sort(x[0].astype(float)).reshape(-1, MANY) for x in (found, wanted)), strict=True
    ):
        ours, theirs = (np.searchsorted(row, np.concatenate(rows), "right") for row in rows)
        assert abs(ours - theirs).max() < np.sqrt(MANY * np.log(2e12))


def sample_shape(draw):
    return draw.choice(
        [(MANY,), (2, MANY), tuple(draw.integer(0, 3) for _ in range(draw.integer(0, 3)))]
    )


@generates("RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike")
def continuous(draw):
    is_like, shape = draw.operator.endswith("Like"), sample_shape(draw)
    names = ("mean", "scale") if "Normal" in draw.operator else ("low", "high")
    values = draw.maybe(draw.uniform(-3, 0)), draw.maybe(draw.uniform(1, 3))
    options = dict(zip(names, values, strict=True), seed=draw.maybe(draw.uniform(0, 99)))
    options["dtype"] = draw.maybe(code_of(draw.dtype("T2" if is_like else "T")))
    if is_like:
        return draw.node(draw.array(shape, draw.dtype("T1")), compare=alike, **options)
    return draw.node(shape=shape, compare=alike, **options)


@generates("Bernoulli")
def bernoulli(draw):
    shape = sample_shape(draw)
    x = np.broadcast_to(draw.array((*shape[:-1], 1)[: len(shape)], draw.dtype("T1"), 0, 1), shape)
    dtype = draw.maybe(code_of(draw.dtype("T2")))
    return draw.node(x.copy(), dtype=dtype, seed=draw.maybe(3.0), compare=alike)


def tossed(node):
    chances, code = node.inputs[0], node["dtype"]
    dtype = tensor_dtype_to_np_dtype(code) if code else chances.dtype
    return [np.asarray(np.random.default_rng(0).random(chances.shape) < chances, dtype)]


@departs("Bernoulli", right=tossed)
def bernoulli_by_its_function_body(node):
    """The body gives 1 with probability 1 - p, and the spec with p."""
    return True


@generates("Multinomial")
def multinomial(draw):
    return draw.node(
        draw.array((draw.size(1, 3), draw.size(1)), draw.dtype("T1"), -2, 2, edges=[100, -100]),
        sample_size=draw.choice([None, 3, MANY, MANY]),
        dtype=draw.maybe(code_of(draw.dtype("T2"))),
        seed=draw.maybe(3.0),
        compare=alike,
    )
