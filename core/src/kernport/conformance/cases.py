"""The table of cases. Sizes are odd on purpose, and straddle those at which kernels change."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kernport.conformance.inputs import Input, floats, given, integers, planted, weights

FLOATS = "float32", "float16", "bfloat16"
FORMATS = "f32", "f16", "bf16", "q4_0", "q8_0", "q4_1", "q5_0"
LAYOUTS = "gaps", "rows", "flipped", "transposed"

#: The largest normalized mean squared error, by the least precise dtype or format in a case.
TOLERANCES = {"float16": 1e-6, "f16": 1e-6, "bfloat16": 1e-5, "bf16": 1e-5, "f32": 1e-10}
FULL_PRECISION, BLOCK_QUANTIZED = 1e-10, 1e-4


class Case:
    """A call of a public function. An `Input` given as `out` fixes its dtype and layout.

    `hostile` maps the position or name of an index argument to values that a replay must refuse.
    """

    def __init__(
        self,
        function: str,
        *arguments: Any,
        note: str = "",
        exact: bool = False,
        hostile: dict[int | str, int] | None = None,
        **options: Any,
    ) -> None:
        self.function, self.hostile = function, hostile or {}
        self.arguments: dict[int | str, Any] = dict([*enumerate(arguments), *options.items()])
        listed = [*map(str, arguments), *(f"{key}={value}" for key, value in options.items())]
        self.name = f"{function}({', '.join(listed)}) {note}".rstrip()
        inputs = [x for x in self.arguments.values() if isinstance(x, Input)]
        self.dtypes = {options.get("dtype", "float32"), *(x.dtype for x in inputs)}
        limits = [TOLERANCES.get(dtype, FULL_PRECISION) for dtype in self.dtypes]
        limits += [TOLERANCES.get(x.format, BLOCK_QUANTIZED) for x in inputs if x.format]
        self.tolerance = FULL_PRECISION if exact else max(limits)

    def __repr__(self) -> str:
        return self.name


def _elementwise() -> Iterator[Case]:
    for function in "add", "subtract", "multiply", "swiglu":
        yield Case(function, floats(3, 67), floats(3, 67))
    for function in "negative", "exp", "sigmoid", "silu":
        yield Case(function, floats(131, scale=3))
    for dtype in FLOATS:
        yield Case("swiglu", floats(37, 1001, dtype=dtype), floats(37, 1001, dtype=dtype))
    for layout in LAYOUTS:
        yield Case("add", floats(5, 3, 41, layout=layout), floats(5, 3, 41))
        yield Case("copy", floats(5, 3, 41, layout=layout))
        yield Case("copy", floats(41), out=floats(5, 3, 41, dtype="float16", layout=layout))
    yield Case("divide", floats(9, 23), 3.0)
    yield Case("add", floats(), floats())
    yield Case("add", floats(2, 1, 5, 1, 19), floats(3, 1, 4, 1))
    yield Case("add", floats(70, dtype="float16"), floats(70))
    yield Case("copy", integers(7, 33, start=-(2**40), stop=2**40))
    yield Case("exp", given([-np.inf, -200, -0.0, 1, 200, np.inf, np.nan]), note="at the limits")
    yield Case("swiglu", given([-1e5, -90, 0, 90, np.nan]), floats(5), note="at the limits")
    for dtype in FLOATS[1:]:
        yield Case("cast", floats(3, 77), dtype=dtype)
        yield Case("cast", floats(3, 77, dtype=dtype), dtype="float32", exact=True)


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
            yield Case("linear", x, given(matrix, format=format), note="at full scale", exact=True)
        for dtype in FLOATS:
            yield Case("linear", floats(rows, 77, dtype=dtype), floats(35, 77, dtype=dtype))
            yield Case("linear", floats(rows, 64, dtype=dtype), weights(35, 64, "q8_0"))
        for layout in LAYOUTS:
            yield Case("linear", floats(rows, 45, layout=layout), floats(21, 45, layout=layout))
        yield Case("linear", floats(rows, 43), weights(1, 43, "f16"))
        large = given(np.full((rows, 4096), 300), "float16")
        yield Case("linear", large, large, out=floats(rows, rows), note="past float16's range")
    yield Case("linear", floats(64), weights(40, 64, "q4_0"))
    yield Case("linear", floats(2, 3, 64, layout="rows"), weights(40, 64, "q4_0"))
    yield Case("linear", given(np.zeros((2, 64))), weights(5, 64, "q4_0"), note="on zeros")


def _products() -> Iterator[Case]:
    for dtype in FLOATS:
        yield Case("gemm", floats(13, 45, dtype=dtype), floats(45, 19, dtype=dtype))
        yield Case("gemv", floats(33, 45, dtype=dtype), floats(45, dtype=dtype))
        yield Case("dot", floats(333, dtype=dtype), floats(333, dtype=dtype))
    yield Case("gemm", floats(2, 1, 5, 9), floats(3, 9, 7, layout="transposed"))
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
        yield Case("gather_rows", weights(11, 96, format), indices, exact=True, hostile={1: 11})
    yield Case("gather_rows", floats(11, 45, layout="gaps"), indices, hostile={1: -12})
    yield Case("gather_rows", integers(11, 45, stop=99), integers(stop=11, dtype="int32"))
    positions = given([7, 0, -1, 3], "int32")
    for dtype in FLOATS:
        cache = floats(2, 3, 9, 45, dtype=dtype, layout="rows")
        yield Case("scatter_rows", floats(2, 3, 4, 45), positions, out=cache, hostile={1: 9})
    yield Case("scatter_rows", floats(4, 19), positions, out=floats(9, 19, layout="gaps"))


CASES = [
    case
    for group in (_elementwise, _normalization, _linear, _products, _rope, _attention, _rows)
    for case in group()
]
