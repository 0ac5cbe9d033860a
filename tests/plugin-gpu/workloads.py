"""Calls of real sizes, and the kernel variants that they launch. Nothing is executed."""

from functools import partial
from unittest.mock import patch

import numpy as np

import kernport as kp
from kernport.primitives import PRIMITIVES
from kernport_gpu import compiler, coverage
from kernport_gpu.steps import FOR_FLOATS

from .stand_in import StandIn, build

BLOCK_FORMATS = [name for name in coverage.FORMATS if kp.FORMATS[name].block > 1]
X = kp.Expression.input(0)


def weights(format, rows=2048, columns=2048):
    return kp.Weights(format, (rows, columns), bytes(rows * kp.FORMATS[format].row_bytes(columns)))


def every_primitive():
    expression = X + 1.5
    for name in sorted(FOR_FLOATS - {"constant"}):
        expression = kp.Expression(name, *[expression, X, X * X][: PRIMITIVES[name].arity]) * X
    return expression


def linear(format, rows, new):
    kp.linear(new(rows, 2048), weights(format, 8192 if rows > 64 else 2048))


def linear_past_float16(new):
    block = np.float16([2e4] + [0] * 8).tobytes()
    kp.linear(new(512, 2048), kp.Weights("q4_0", (16384, 2048), block * (16384 * 64)))


def gemm(dtype, new):
    kp.gemm(*(new(4096, 4096, dtype=dtype) for _ in range(2)))


def attention(tokens, new, width=128, dtype="float16", **options):
    cache, lengths = new(1, 8, 4096, width, dtype=dtype), new(1, dtype="int32")
    kp.attention(new(1, 32, tokens, width), cache, cache, causal=True, lengths=lengths, **options)


def the_rest(new):
    x, vector, indices = new(512, 2048), new(2048), new(512, dtype="int32")
    kp.layer_norm(x, vector, vector)
    kp.softmax(x)
    kp.elementwise(every_primitive(), x)
    kp.add(indices, indices)
    kp.cast(x.T, "bfloat16")
    kp.rope(new(1, 32, 512, 64), new(512, 32), new(512, 32))
    kp.argmax(x)
    kp.mean(x, axis=0)
    kp.min(x, axis=1)
    kp.top_k(x[:, :64], 8)
    kp.gather_rows(weights("q6_k"), indices)
    kp.scatter_rows(new(8, 512, 64), indices, out=new(8, 4096, 64, dtype="float16"))
    kp.expert_linear(x, indices, *[weights("q4_0")] * 2)
    kp.linear(x[:1], weights("f16"), vector, kp.Expression("gelu", X * 1.5), x[1:2])


WORKLOADS = {
    **{f"decode {name}": partial(linear, name, 1) for name in BLOCK_FORMATS},
    **{f"prefill {name}": partial(linear, name, 512) for name in BLOCK_FORMATS},
    "prefill in float32": linear_past_float16,
    "prefill a few rows": partial(linear, "q4_0", 16),
    **{f"gemm {name}": partial(gemm, name) for name in ("float16", "bfloat16", "float32")},
    "attention decode": partial(attention, 1),
    "attention prefill": partial(attention, 512),
    "attention options": lambda new: attention(
        64, new, 256, "bfloat16", mask=new(64, 4096), window=1024, soft_cap=30.0
    ),
    "attention float32": partial(attention, 64, width=64, dtype="float32"),
    "the rest": the_rest,
}


def launched_by(workload, card):
    """The driver, and each variant that the workload launches on such a card."""
    stand_in = StandIn(card)
    backend = stand_in.backend()
    with patch.object(compiler, "build", build), kp.using(backend):
        workload(lambda *shape, dtype="float32": backend.device.empty(shape, dtype))
    return backend.device.driver, list(dict.fromkeys(each for each, *_ in stand_in.launched))
