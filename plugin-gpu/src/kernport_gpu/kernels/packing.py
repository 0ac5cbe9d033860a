"""Weights on the GPU. Every block format becomes one layout, with the same bits to each weight.

GGUF's blocks are 18 or 210 bytes long, and so cannot be read in aligned vectors. Here each field
has a plane of its own. Four words of `low` hold the low nibbles of 32 weights: nibble j of word i
belongs to weight 4j + i, so that one shift of a vector meets one vector of activations. `high` has
an entry for each word, with the remaining bits in the same order. A weight's value is

    scale * fine_scale * (integer - zero) + minimum * fine_minimum
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl

import kernport as kp
from kernport import Array, Weights
from kernport.dtypes import as_dtype
from kernport_gpu.compiler import like
from kernport_gpu.device import GpuDevice
from kernport_gpu.kernels.common import Const, Tensor, Tuple, jit, pieces
from kernport_gpu.launching import Queue, Strided


class Field(NamedTuple):
    """Small integers in a GGUF block: `run` bytes give their lowest bits, then their next."""

    at: Any
    bits: Any
    run: Any


class Layout(NamedTuple):
    """Where a GGUF block keeps its fields, and how many weights share a scale."""

    low: Any
    high: Any
    zero: Any
    scale: Any = 0
    minimum: Any = None
    fine: Any = None
    group: Any = 32


LAYOUTS = {
    "q4_0": Layout(Field(2, 4, 16), None, zero=8),
    "q4_1": Layout(Field(4, 4, 16), None, zero=0, minimum=2),
    "q5_0": Layout(Field(6, 4, 16), Field(2, 1, 1), zero=16),
    "q5_1": Layout(Field(8, 4, 16), Field(4, 1, 1), zero=0, minimum=2),
    "q8_0": Layout(Field(2, 8, 1), None, zero=128),
    "q4_k": Layout(Field(16, 4, 32), None, zero=0, minimum=2, fine=4),
    "q5_k": Layout(Field(48, 4, 32), Field(16, 1, 32), zero=0, minimum=2, fine=4),
    "q6_k": Layout(Field(0, 4, 64), Field(128, 2, 32), zero=32, scale=208, fine=192, group=16),
}
_FLOATS = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_WORDS_AT_ONCE = 256


class Packed(NamedTuple):
    """The planes, any of which but `low` and `scale` may be None, and the constants."""

    low: Any
    high: Any
    scale: Any
    minimum: Any
    fine_scale: Any
    fine_minimum: Any
    bits: Any
    zero: Any
    group: Any
    block: Any
    #: Whether every weight that the scales allow lies inside float16's range.
    fits_half: Any


@jit
def _read_field(block: Tensor, field: Field, index: Tensor) -> Tensor:
    to_a_byte: tl.constexpr = 8 // field.bits
    byte = tl.load(
        block + field.at + index // (to_a_byte * field.run) * field.run + index % field.run
    )
    shift = index // field.run % to_a_byte * field.bits
    return byte.to(tl.int32) >> shift & ((1 << field.bits) - 1)


@jit
def _read_half(place: Tensor) -> Tensor:
    return tl.load(place.to(tl.pointer_type(tl.float16)))


@jit
def _read_six_bits(fine: Tensor, index: Tensor, which: Const) -> Tensor:
    """One of eight scales (0) or minimums (1). The last four borrow the first four's top bits."""
    byte = tl.load(fine + 4 * which + index % 4).to(tl.int32)
    nibble = tl.load(fine + 8 + index % 4).to(tl.int32) >> 4 * which & 15
    return tl.where(index < 4, byte & 63, byte >> 6 << 4 | nibble)


@jit
def pack_kernel(
    raw: Strided, layout: Layout, w: Packed, words: Tensor, block_bytes: Const, span: Const
) -> None:
    """Words that share a scale all write it, and those past the end repeat the last."""
    word = tl.minimum(tl.program_id(0) * span + tl.arange(0, span), words - 1)
    number = word // (w.block // 8)
    block = raw.start + number.to(tl.int64) * block_bytes
    nibble = tl.arange(0, 8)[None, :]
    index = (word % (w.block // 8) // 4 * 32 + word % 4)[:, None] + 4 * nibble
    integers = _read_field(block[:, None], layout.low, index)
    if layout.high is not None:
        integers |= _read_field(block[:, None], layout.high, index) << 4
    if w.bits == 8:
        integers ^= 128  # They were signed.
    tl.store(w.low.start + word, tl.sum((integers & 15) << 4 * nibble, 1))
    if w.high is not None:
        tl.store(w.high.start + word, tl.sum(integers >> 4 << (w.bits - 4) * nibble, 1))

    tl.store(w.scale.start + number, _read_half(block + layout.scale))
    if w.minimum is not None:
        tl.store(w.minimum.start + number, _read_half(block + layout.minimum))
    group = word // (w.group // 8)
    within = group % (w.block // w.group)
    if w.fine_minimum is not None:
        tl.store(w.fine_scale.start + group, _read_six_bits(block + layout.fine, within, 0))
        tl.store(w.fine_minimum.start + group, -_read_six_bits(block + layout.fine, within, 1))
    elif w.fine_scale is not None:
        tl.store(w.fine_scale.start + group, tl.load(block + layout.fine + within))


@jit
def load_words(w: Packed, word: Tensor, mask: Tensor) -> Tuple:
    """The low and high bits, by the word's number in the whole matrix. Masked ones may be any."""
    low = tl.load(w.low.start + word, mask)
    high = low if w.high is None else tl.load(w.high.start + word, mask).to(tl.int32)
    return low, high


@jit
def load_scales(w: Packed, group: Tensor, mask: Tensor) -> Tuple:
    """The scale and the minimum, by the group's number in the whole matrix."""
    block = group // (w.block // w.group)
    scale = tl.load(w.scale.start + block, mask, 0).to(tl.float32)
    minimum = tl.zeros_like(scale)
    if w.minimum is not None:
        minimum = tl.load(w.minimum.start + block, mask, 0).to(tl.float32)
    if w.fine_scale is not None:
        scale *= tl.load(w.fine_scale.start + group, mask, 0).to(tl.float32)
    if w.fine_minimum is not None:
        minimum *= tl.load(w.fine_minimum.start + group, mask, 0).to(tl.float32)
    return scale, minimum


@jit
def unpack(w: Packed, row: Tensor, first: Tensor, width: Tensor, span: Const) -> Tensor:
    """`span` float32 values of each of a column of rows, from `first` on. Zeros follow the end."""
    height: tl.constexpr = row.shape[0]
    word = first // 32 * 4 + tl.arange(0, span // 8)[None, :]
    low, high = load_words(w, row * (width // 32) * 4 + word, word < width // 32 * 4)
    nibble = tl.arange(0, 8)[None, None, :, None]
    integers = tl.reshape(low, (height, span // 32, 1, 4)) >> 4 * nibble & 15
    if w.high is not None:
        high = tl.reshape(high, (height, span // 32, 1, 4)) >> (w.bits - 4) * nibble
        integers |= (high & ((1 << w.bits - 4) - 1)) << 4
    # As the fraction of 2**23, an integer needs no conversion, which is a slow instruction.
    values = (integers | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + w.zero)

    group = first // w.group + tl.arange(0, span // w.group)[None, :]
    scale, minimum = load_scales(w, row * (width // w.group) + group, group < width // w.group)
    values = tl.reshape(values, (height, span // w.group, w.group)) * scale[:, :, None]
    if w.minimum is not None:
        values += minimum[:, :, None]
    return tl.reshape(values, (height, span))


def resident(device: GpuDevice, matrices: Sequence[Weights]) -> Array | Packed:
    """Matrices of one format, each below the last, uploaded the first time that they are used."""
    first, *rest = matrices
    return first.prepared((device, *rest), partial(_upload, device, matrices))


def _upload(device: GpuDevice, matrices: Sequence[Weights]) -> Array | Packed:
    format, width = kp.FORMATS[matrices[0].format], matrices[0].shape[1]
    rows = sum(w.shape[0] for w in matrices)
    raw, at = device.empty((rows * format.row_bytes(width),), np.uint8), 0
    for w in matrices:
        device.write(raw.storage, at, w.data.reshape(-1))
        at += w.data.size
    if format.name in _FLOATS:
        dtype = as_dtype(_FLOATS[format.name])
        strides = width * dtype.itemsize, dtype.itemsize
        result: Array | Packed = device.view(raw.storage, (rows, width), dtype, strides, 0)
    else:
        result = _pack(device, raw, format, rows * width, all(map(_fits_half, matrices)))
    for w in matrices[1:]:
        w.prepared((device, "stacked"), bool)  # Lets a mapped file have its pages back.
    return result


def _pack(device: GpuDevice, raw: Array, format: kp.Format, count: int, fits_half: bool) -> Packed:
    layout = LAYOUTS[format.name]
    bits = layout.low.bits + (layout.high.bits if layout.high else 0)
    has_minimum, has_fine = layout.minimum is not None, layout.fine is not None

    def plane(wanted: bool, weights_to_each: int, dtype: str) -> Array:
        return device.empty((count // weights_to_each,), dtype) if wanted else None

    packed = Packed(
        plane(True, 8, "i4"),
        plane(bits > 4, 8, f"u{bits - 4}"),
        plane(True, format.block, "f2"),
        plane(has_minimum, format.block, "f2"),
        plane(has_fine, layout.group, "i1"),
        plane(has_fine and has_minimum, layout.group, "i1"),
        *map(tl.constexpr, (bits, layout.zero, layout.group, format.block, fits_half)),
    )
    words, span = count // 8, _WORDS_AT_ONCE
    arguments = raw, _constants(layout), packed, words, tl.constexpr(format.block_bytes)
    # A queue of its own, because this must run once and now, also during a recording.
    Queue(device).launch(pack_kernel, pieces(words, span), *arguments, span=span)
    return packed


def _fits_half(w: Weights) -> bool:
    layout, format = LAYOUTS[w.format], kp.FORMATS[w.format]
    halves = w.data.reshape(-1, format.block_bytes).view(np.uint16)

    def largest(at: int | None) -> float:
        return 0 if at is None else float((halves[:, at // 2] & 0x7FFF).max().view(np.float16))

    reach = largest(layout.scale) * (layout.zero or 31) + largest(layout.minimum)
    return reach * (1 if layout.fine is None else 128) <= 65504


def _constants(value: Any) -> Any:
    return (
        like(value, [*map(_constants, value)]) if isinstance(value, tuple) else tl.constexpr(value)
    )
