"""Writing the simple block formats. Each rounding is the one that `gguf.quants` makes."""

from collections.abc import Callable
from functools import partial

import kernport as kp
from kernport_jit.kernel import Kernel
from kernport_jit.kernels.elementwise import dense_rows
from kernport_jit.kernels.formats import FORMATS, GROUP, BlockFormat
from kernport_jit.language import (
    Array,
    Span,
    Value,
    add_pairs,
    as_value,
    constant,
    f32,
    i32,
    lane_numbers,
    largest,
    loop,
    maximum,
    minimum,
    reduce,
    smallest,
    u8,
    where,
)
from kernport_jit.runtime.batch import Batch


def _symmetric(bits: int, x: Value) -> list[Value]:
    """The first value of the largest magnitude gets the lowest code."""
    peak = reduce(largest, abs(x))
    is_peak = (abs(x) == peak) | (x != x)
    place_and_sign = lane_numbers(GROUP) << 1 | (x.view(i32) < 0).to(i32)
    sign = reduce(minimum, where(is_peak, place_and_sign, 2 * GROUP)) << 31
    scale = (peak.view(i32) | sign).view(f32) / -(2.0 ** (bits - 1))
    return [scale, *_planes(bits, x * _inverse(scale) + (2 ** (bits - 1) + 0.5))]


def _with_offset(bits: int, x: Value) -> list[Value]:
    least = reduce(smallest, x)
    scale = (reduce(largest, x) - least) / (2.0**bits - 1)
    return [scale, least, *_planes(bits, (x - least) * _inverse(scale) + 0.5)]


def _bytes(x: Value) -> list[Value]:
    """Halves round away from zero."""
    scale = reduce(largest, abs(x)) / 127.0
    size = (_cut(2.0 * abs(x * _inverse(scale)), 255) + 1) >> 1
    return [scale, where(x < 0.0, -size, size).to(u8)]


def _inverse(scale: Value) -> Value:
    return where(scale == 0.0, as_value(0.0), 1.0 / scale)


def _cut(x: Value, most: int) -> Value:
    """Towards zero. What is not finite gives 0, and leaves the block to its scale."""
    return minimum(where(abs(x) < 1e6, maximum(x, 0.0), 0.0).to(i32), most)


def _planes(bits: int, unrounded: Value) -> list[Value]:
    codes = _cut(unrounded, 2**bits - 1).to(u8)
    low = codes[:16] & 15 | codes[16:] << 4
    if bits == 4:
        return [low]
    high = codes >> 4 << constant(codes.type, [lane % 8 for lane in range(GROUP)])
    return [add_pairs(add_pairs(add_pairs(high))), low]


#: For each format, the fields of the block that holds some values.
QUANTIZERS: dict[str, Callable[[Value], list[Value]]] = {
    "q4_0": partial(_symmetric, 4),
    "q4_1": partial(_with_offset, 4),
    "q5_0": partial(_symmetric, 5),
    "q5_1": partial(_with_offset, 5),
    "q8_0": _bytes,
}


@Kernel
def quantize_row(row: Value, name: str, format: BlockFormat, x: Array, out: Array) -> None:
    values, result = x.row(row), out.row(row)
    for index in loop(x.shape[-1] // GROUP):
        block = result + index * format.block_bytes
        fields = QUANTIZERS[name](values[Span(index * GROUP, GROUP)])
        for field, value in zip(format.fields, fields, strict=True):
            block.view(field.times(1))[Span(0, field.lanes)] = value
            block += field.size


def quantize_rows(batch: Batch, x: kp.Array, name: str, out: kp.Array) -> None:
    x = dense_rows(batch, x)
    batch.launch(quantize_row, x.size // x.shape[-1], x.size * 0.7, name, FORMATS[name], x, out)
