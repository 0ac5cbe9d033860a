"""The table of cases. Sizes are odd on purpose, and straddle those at which kernels change."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from kernport.conformance.case import FULL_PRECISION, WINOGRAD, Case
from kernport.conformance.grids import BINARY, BLOCK_FORMATS, GRIDS, UNARY
from kernport.conformance.inputs import floats, given, integers, planted, weights

FLOATS = "float32", "float16", "bfloat16"
FORMATS = "f32", "f16", "bf16", "q4_0", "q8_0"
MORE_FORMATS = [format for format in BLOCK_FORMATS if format not in FORMATS]
LAYOUTS = "gaps", "rows", "flipped", "transposed"


def _elementwise() -> Iterator[Case]:
    for function in BINARY:
        yield Case(function, floats(3, 67), floats(3, 67))
    for function in UNARY:
        yield Case(function, floats(131, scale=3))
    for dtype in FLOATS:
        yield Case("swiglu", floats(37, 1001, dtype=dtype), floats(37, 1001, dtype=dtype))
    for layout in LAYOUTS:
        yield Case("add", floats(5, 3, 41, layout=layout), floats(5, 3, 41))
        yield Case("copy", floats(5, 3, 41, layout=layout))
        yield Case("copy", floats(41), out=floats(5, 3, 41, dtype="float16", layout=layout))
    yield Case("gelu", floats(131, scale=3), approximate="tanh")
    yield Case("pow", floats(3, 67), integers(67, start=-3, stop=4, dtype="float32"))
    yield Case("pow", floats(131), 1.7)
    yield Case("clamp", planted(floats(131), 5, np.nan), -0.5, floats(131, scale=0.1))
    yield Case("where", integers(3, 67, stop=2, dtype="bool"), floats(67), 2.0)
    yield Case("concat", floats(3, 5), floats(3, 41, layout="gaps"), floats(3, 1), axis=1)
    for dtype in "float32", "float16", "int8":
        yield Case("transpose", floats(75, 131, dtype=dtype, scale=20))
    yield Case("transpose", floats(9, 3, 20), axes=(1, 2, 0))
    yield Case("transpose", floats(2, 3, 5000), axes=(0, 2, 1))
    yield Case("divide", floats(9, 23), 3.0)
    yield Case("add", floats(), floats())
    yield Case("add", floats(2, 1, 5, 1, 19), floats(3, 1, 4, 1))
    yield Case("add", floats(70, dtype="float16"), floats(70))
    yield Case("copy", integers(7, 33, start=-(2**40), stop=2**40))
    yield Case("exp", given([-np.inf, -200, -0.0, 1, 200, np.inf, np.nan]), note="at the limits")
    yield Case("swiglu", given([-1e5, -90, 0, 90, np.nan]), floats(5), note="at the limits")
    for dtype in FLOATS[1:]:
        yield Case("cast", floats(3, 77), dtype=dtype)
        yield Case("cast", floats(3, 77, dtype=dtype), dtype="float32", tolerance=FULL_PRECISION)


def _integers() -> Iterator[Case]:
    for dtype in "int8", "uint8", "int32", "int64":
        x = integers(3, 67, stop=11, dtype=dtype)
        yield from (Case(function, x, x) for function in ("multiply", "maximum", "less"))
        yield Case("cast", x, dtype="float32")
        yield Case("cast", integers(3, 67, stop=99, dtype="float32"), dtype=dtype)
    flags = integers(3, 67, stop=2, dtype="bool")
    yield from (Case(function, flags, flags) for function in ("add", "multiply", "equal"))
    yield Case("cast", integers(131, start=-99, stop=99), dtype="int16")
    yield Case("subtract", integers(131, stop=256, dtype="uint8"), floats(131))
    halves = given([*np.arange(-7, 8) / 2, -0.3, 2**23 + 1, 1e10, np.inf, np.nan])
    yield from (Case(function, halves, tolerance=0) for function in ("rint", "floor"))


def _normalization() -> Iterator[Case]:
    for shape in (1,), (2, 7), (2, 3, 576), (67, 1029):
        yield Case("rms_norm", floats(*shape), floats(shape[-1]))
        yield Case("softmax", floats(*shape, scale=4))
    for dtype in FLOATS[1:]:
        yield Case("rms_norm", floats(5, 333, dtype=dtype), floats(333, dtype=dtype), eps=0.1)
        yield Case("softmax", floats(5, 333, dtype=dtype))
    for layout in LAYOUTS:
        yield Case("rms_norm", floats(3, 4, 45, layout=layout), floats(45, layout=layout))
        yield Case("softmax", floats(3, 4, 45, layout=layout))
    yield Case("rms_norm", floats(4, 50))
    yield Case("rms_norm", given(np.full((2, 4096), 300), "float16"), note="past float16's range")
    yield Case("softmax", floats(19, 5, 11), axis=0)
    yield Case("softmax", floats(3, 40, scale=1e4), note="on large values")
    for function in "rms_norm", "softmax":
        yield Case(function, planted(floats(3, 45), (1, 44), np.nan), note="with a NaN")
    yield Case("softmax", planted(floats(3, 45), np.s_[:, 5:], -np.inf), note="with -inf")


def _along_axes() -> Iterator[Case]:
    for axis, length in (-1, 45), (1, 19):
        x, vector = floats(3, 19, 45), floats(length)
        yield Case("log_softmax", x, axis=axis)
        yield Case("l2_norm", x, axis=axis)
        yield Case("rms_norm", x, vector, axis=axis)
        yield Case("layer_norm", x, vector, vector, axis=axis)
        yield Case("layer_norm", x, axis=axis)
    yield Case("layer_norm", floats(5, 333, dtype="float16"), floats(333), floats(333))
    for function in "sum", "mean", "max", "min", "argmax":
        yield Case(function, floats(40_001))
        yield Case(function, floats(2, 600, 37), axis=1, keepdims=True)
        yield Case(function, floats(5, 3, 41, layout="gaps"), axis=-1)
        yield Case(
            function, planted(floats(5, 70), np.s_[2, 33::9], np.nan), axis=1, note="with NaN"
        )
    yield Case("sum", floats(4, 5, 6, 7), axis=(0, 2, 3))
    yield Case(
        "mean", given(np.full((2, 4096), 300), "float16"), axis=1, note="past float16's range"
    )
    ties = integers(3, 5000, stop=50, dtype="float32")
    yield Case("argmax", ties, axis=1, note="with ties")
    yield Case("top_k", planted(ties, (1, 77), np.nan), 130, note="with ties and a NaN")
    yield Case("top_k", floats(19, 4), 19, axis=0)
    for dtype in "float32", "float16", "int64":
        x, indices = floats(5, 9, dtype=dtype, scale=20), integers(3, 9, start=-5, stop=5)
        yield Case("gather_along", x, indices, axis=0, hostile={1: 5})


def _hidden_keys() -> Iterator[Case]:
    spoiled, is_seen = planted(floats(1, 2, 40, 16), np.s_[:, :, 7], np.nan), np.arange(40) != 7
    for queries in 1, 35:
        for mask in given(is_seen, "bool"), given(np.where(is_seen, 0, -np.inf)):
            q = floats(1, 2, queries, 16)
            yield Case("attention", q, spoiled, spoiled, mask=mask, note="with a hidden NaN")


def _formats() -> Iterator[Case]:
    for format in MORE_FORMATS:
        for rows in 1, 35:
            yield Case("linear", floats(rows, 1280), weights(37, 1280, format))
        yield Case(
            "gather_rows", weights(5, 512, format), given([4, 0], "int32"), tolerance=FULL_PRECISION
        )
    for format in "q4_0", "q4_1", "q5_0", "q5_1", "q8_0":
        x = planted(floats(40, 96, dtype="float16"), 3, 0)  # So few digits make many ties.
        yield Case("quantize_rows", x, format, tolerance=0)


def _fused_linear() -> Iterator[Case]:
    for rows in 1, 35:
        x, bias, residual = floats(rows, 96), floats(45), floats(rows, 45)
        for w in weights(45, 96, "q4_0"), floats(45, 96):
            yield Case("linear", x, w, bias, "relu", residual)
        matrices = [weights(128, 96, "q4_0"), weights(256, 96, "q4_0"), weights(5, 96, "q8_0")]
        yield Case("shared_linear", x, *matrices)
    experts = [weights(45, 96, "q8_0")] * 3
    for rows in 5, 21:
        x, choices = floats(2, rows, 96), integers(2, rows, stop=3)
        yield Case("expert_linear", x, choices, *experts, hostile={1: 3})


def _images() -> Iterator[Case]:
    x = floats(2, 6, 13, 21)
    yield Case("conv2d", x, floats(7, 6, 3, 3), floats(7), padding=1, activation="relu")
    yield Case("conv2d", x, floats(8, 3, 2, 5), stride=(3, 2), padding=((0, 1), (2, 1)), groups=2)
    yield Case("conv2d", x, floats(5, 6, 3, 3, layout="gaps"), stride=3, dilation=(2, 1))
    yield Case("conv2d", x, floats(19, 6, 1, 1), floats(19))
    yield Case(
        "conv2d", floats(2, 6, 13, 21, dtype="float16", layout="flipped"), floats(7, 6, 2, 2)
    )
    for stride in 1, 2:
        yield Case("conv2d", x, floats(6, 1, 3, 3), floats(6), stride=stride, padding=1, groups=6)
    wide = floats(2, 17, 14, 37), floats(19, 17, 3, 3), floats(19)
    yield Case("conv2d", *wide, padding=1, activation="relu", tolerance=WINOGRAD)
    yield Case("conv1d", floats(1, 3, 9000), floats(4, 3, 5), stride=2, padding=2, dilation=3)
    yield Case(
        "max_pool2d", planted(x, (0, 1, 5, 5), np.nan), 3, stride=2, padding=1, note="with a NaN"
    )
    yield Case("max_pool1d", floats(2, 3, 99), 4, dilation=2)
    yield Case("avg_pool2d", x, (2, 3))
    yield Case("avg_pool2d", x, 3, stride=1, padding=1, count_padding=False)
    yield Case("avg_pool1d", floats(2, 3, 99), 5, stride=2, padding=2)
    large = floats(1, 2, 24, 25)  # Windows of so many taps need a longer sum than float32's.
    yield from (Case("avg_pool2d", large, 23, padding=1, count_padding=x) for x in (True, False))
    yield Case("conv2d", large, floats(2, 1, 23, 23), groups=2)


def _pixels() -> Iterator[Case]:
    x = floats(2, 9, 11, 6)
    fused: Any = {"activation": "relu", "padding": 1}
    yield Case("conv2d_nhwc", x, weights(37, 6, "f32"), 1, floats(37))
    yield Case("conv2d_nhwc", x, weights(7, 54, "f32"), 3, residual=floats(2, 9, 11, 7), **fused)
    window: Any = {"stride": (3, 2), "padding": ((0, 1), (2, 1)), "dilation": (1, 2), "groups": 2}
    yield Case(
        "conv2d_nhwc", floats(*x.shape, layout="gaps"), weights(8, 18, "f32"), (2, 3), **window
    )
    yield Case("conv2d_nhwc", floats(1, 5, 5, 700), weights(19, 6300, "f32"), 3, stride=2, **fused)
    for format in "f32", "f16", "bf16":
        wide = floats(2, 13, 14, 17), weights(19, 153, format), 3, floats(19)
        residual = floats(2, 13, 14, 19, layout="rows")
        yield Case("conv2d_nhwc", *wide, residual=residual, tolerance=WINOGRAD, **fused)
    x = floats(2, 7, 9, 83)
    yield Case("conv2d_nhwc", x, weights(83, 9, "f32"), 3, floats(83), groups=83, **fused)
    yield Case("conv2d_nhwc", x, weights(83, 6, "f32"), (2, 3), **window | {"groups": 83})
    for kind, images in ("max", planted(x, (0, 1, 5, 5), np.nan)), ("mean", x), ("mean_inside", x):
        yield Case("pool2d_nhwc", images, kind, 3, stride=2, padding=1)
    large = floats(1, 24, 25, 9)
    yield from (Case("pool2d_nhwc", large, kind, 23, padding=1) for kind in ("mean", "mean_inside"))
    yield Case("conv2d_nhwc", large, weights(9, 23 * 23, "f32"), 23, groups=9)


def _linear() -> Iterator[Case]:
    for format in FORMATS:
        for rows in 1, 2, 3, 4, 5, 17, 131:
            yield Case("linear", floats(rows, 160), weights(101, 160, format))
        for rows in 1, 9:
            yield Case("linear", floats(rows, 2688), weights(67, 2688, format))
            x = planted(floats(rows, 64), (0, 37), np.nan)
            yield Case("linear", x, weights(9, 64, format), note="with a NaN")
        for rows in 1, 4, 5, 129:
            x = planted(floats(rows, 96), (-1, 70), 1e5)
            yield Case("linear", x, weights(200, 96, format), note="with an outlier")
    for rows in 1, 7:
        # Whole numbers that the formats hold exactly, so any saturated sum shows.
        x = given(np.resize([[127.0], [-127.0]], (rows, 1)) * np.ones(256))
        for format, extremes in ("q8_0", [127, -127]), ("q4_0", [-8, 7]):
            matrix = np.resize(np.reshape(extremes, (2, 1)), (18, 1)) * np.ones(256)
            matrix[:, ::32] = extremes[0]
            yield Case(
                "linear",
                x,
                given(matrix, format=format),
                note="at full scale",
                tolerance=FULL_PRECISION,
            )
        for dtype in FLOATS:
            yield Case("linear", floats(rows, 77, dtype=dtype), floats(35, 77, dtype=dtype))
            yield Case("linear", floats(rows, 64, dtype=dtype), weights(35, 64, "q8_0"))
        for layout in LAYOUTS:
            yield Case("linear", floats(rows, 45, layout=layout), floats(21, 45, layout=layout))
        yield Case("linear", floats(rows, 43), weights(1, 43, "f16"))
        large = given(np.full((rows, 4096), 300), "float16")
        yield Case("linear", large, large, out=floats(rows, rows), note="past float16's range")
    yield Case("linear", floats(7, 43, dtype="bfloat16"), weights(35, 43, "bf16"))
    yield Case("linear", floats(64), weights(40, 64, "q4_0"))
    yield Case("linear", floats(2, 3, 64, layout="rows"), weights(40, 64, "q4_0"))
    yield Case("linear", given(np.zeros((2, 64))), weights(5, 64, "q4_0"), note="on zeros")


def _products() -> Iterator[Case]:
    for dtype in FLOATS:
        yield Case("gemm", floats(13, 45, dtype=dtype), floats(45, 19, dtype=dtype))
        yield Case("gemv", floats(33, 45, dtype=dtype), floats(45, dtype=dtype))
        yield Case("dot", floats(333, dtype=dtype), floats(333, dtype=dtype))
    yield Case("gemm", floats(2, 1, 5, 9), floats(3, 9, 7, layout="transposed"))
    for rows in 1, 2, 7, 300:
        for layout in "dense", "transposed":
            a, b = floats(rows, 530, layout=layout), floats(530, 139, layout=layout)
            yield Case("gemm", a, b, floats(139), alpha=0.5, beta=-2)
    for dtype in FLOATS[1:]:
        yield Case("gemm", floats(30, 45), floats(45, 19, dtype=dtype))
    for dtype in FLOATS:
        x = floats(2, 19, 45, dtype=dtype)
        for layout in "dense", "transposed":
            yield Case("gemm", x, floats(45, 139, dtype=dtype, layout=layout))
    yield Case("gemm", floats(3, 4), floats(4, 5), given(np.full((3, 5), np.nan)), beta=0)
    yield Case("gemm", floats(2, 33, 20), floats(20, 1))
    yield Case(
        "gemv", floats(33, 700, layout="transposed"), floats(700), floats(33), alpha=2, beta=3
    )
    yield Case("ger", floats(9), floats(41), floats(9, 41), alpha=-0.5)
    octets: Any = {"start": -128, "stop": 128, "dtype": "int8"}
    yield Case("gemm", integers(2, 13, 77, **octets), integers(77, 35, **octets), tolerance=0)
    b = replace(integers(4200, 35, **octets), layout="transposed")
    yield Case("gemm", integers(5, 4200, **octets), b, tolerance=0)
    lowest = given(np.full((9, 2100), -128), "int8"), given(np.full((2100, 9), -128), "int8")
    yield Case("gemm", *lowest, tolerance=0, note="at full scale")
    for rows, inputs in (1, 64), (19, 1100):
        w = replace(integers(35, inputs, **octets), format="i8")
        yield Case("linear", integers(rows, inputs, **octets), w, tolerance=0)
        yield Case("linear", integers(rows, inputs, **octets), w, floats(35))
    for x in floats(40_001), floats(77, layout="flipped"), floats(77, dtype="float16"):
        yield from (Case(function, x) for function in ("nrm2", "asum", "iamax"))
        yield from (Case("axpy", 0.5, x, x), Case("scal", -3, x))
    yield Case("dot", floats(40_001, scale=0.01), given(np.ones(40_001)))
    yield from (
        Case("nrm2", floats(99, scale=scale), note=f"at {scale}") for scale in (1e30, 1e-30)
    )
    large = given(np.full(4096, 300), "float16")
    yield Case("dot", large, large, out=floats(), note="past float16's range")


def _rope() -> Iterator[Case]:
    for interleaved in False, True:
        for width, pairs in (64, 32), (42, 21), (80, 10):
            angles = floats(5, pairs), floats(5, pairs)
            yield Case("rope", floats(2, 3, 5, width), *angles, interleaved=interleaved)
    angles = floats(2, 1, 5, 12), floats(2, 1, 5, 12)
    for layout in LAYOUTS:
        yield Case("rope", floats(2, 3, 5, 24, layout=layout), *angles)
    for dtype in FLOATS[1:]:
        yield Case("rope", floats(2, 3, 5, 24, dtype=dtype), *angles, interleaved=True)


def _attention() -> Iterator[Case]:
    for tokens in 1, 3, 53:
        q, kv = floats(2, 6, tokens, 64), floats(2, 2, 301, 64)
        cache = planted(floats(2, 2, 301, 64, dtype="float16"), np.s_[:, :, 280:], np.nan)
        lengths = integers(2, start=257, stop=281, dtype="int32")
        yield Case("attention", q, kv, kv)
        yield Case("attention", q, kv, kv, causal=True, scale=0.3)
        yield Case("attention", q, kv, kv, causal=True, window=60, soft_cap=2.0)
        yield Case("attention", q, kv, kv, window=8)
        yield Case(
            "attention", q, cache, cache, causal=True, lengths=lengths, hostile={"lengths": 302}
        )
    for tokens in 2, 70:
        q, k, v = floats(1, 2, tokens, 21), floats(1, 2, 59, 21), floats(1, 2, 59, 83)
        allowed = planted(integers(tokens, 59, stop=2, dtype="bool"), 1, False)
        yield Case("attention", q, k, v, causal=True)
        yield Case("attention", q, k, v, mask=allowed, note="with a row fully masked")
        yield Case("attention", q, k, v, causal=True, mask=floats(2, 1, 59))
        yield Case("attention", q, k, v, lengths=given([0], "int64"), note="with no keys")
        yield Case("attention", planted(q, (0, 1, 1, 20), np.nan), k, v, note="with a NaN")
        yield Case("attention", floats(*q.shape, scale=100), k, v, note="on large scores")
        for layout in "rows", "transposed":
            kv = floats(1, 1, 33, 16, layout=layout)
            yield Case("attention", floats(1, 2, tokens, 16, layout=layout), kv, kv, causal=True)
        for dtype in FLOATS[1:]:
            kv = floats(1, 1, 75, 256, dtype=dtype)
            yield Case("attention", floats(1, 1, tokens, 256, dtype=dtype), kv, kv, causal=True)


def _rows() -> Iterator[Case]:
    indices = integers(3, 5, start=-11, stop=11)
    for format in FORMATS:
        yield Case(
            "gather_rows",
            weights(11, 96, format),
            indices,
            tolerance=FULL_PRECISION,
            hostile={1: 11},
        )
    yield Case("gather_rows", floats(11, 45, layout="gaps"), indices, hostile={1: -12})
    yield Case("gather_rows", integers(11, 45, stop=99), integers(stop=11, dtype="int32"))
    positions = given([7, 0, -1, 3], "int32")
    for dtype in FLOATS:
        cache = floats(2, 3, 9, 45, dtype=dtype, layout="rows")
        yield Case("scatter_rows", floats(2, 3, 4, 45), positions, out=cache, hostile={1: 9})
    own_places = given([[[1, 2]], [[8, 0]]], "int64")
    yield Case("scatter_rows", floats(2, 3, 2, 19), own_places, out=floats(2, 3, 9, 19))
    yield Case("scatter_rows", floats(4, 19), positions, out=floats(9, 19, layout="gaps"))


_GROUPS = (
    _elementwise,
    _integers,
    _normalization,
    _along_axes,
    _linear,
    _hidden_keys,
    _formats,
    _fused_linear,
    _products,
    _rope,
    _attention,
    _rows,
    _images,
    _pixels,
)
#: Enough for one more instruction set under kernels that have passed the grids.
TABLE = [case for group in _GROUPS for case in group()]
CASES = [*TABLE, *GRIDS]
