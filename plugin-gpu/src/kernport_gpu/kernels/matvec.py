"""Products of one row of activations at a time, which are limited by reading the weights."""

import math

import triton.language as tl

from kernport import Array
from kernport_gpu.kernels.common import (
    Const,
    Tensor,
    Tuple,
    along,
    fetch,
    jit,
    locate,
    pieces,
    power_of_two,
    report,
)
from kernport_gpu.kernels.finish import Ending, Product, element, finish
from kernport_gpu.kernels.packing import Packed, load_scales, load_words
from kernport_gpu.launching import Queue, Strided

#: Each thread has one vector in flight from so many rows, and uses its activations for them all.
HEIGHT = 8
#: With this many warps on each processor, enough bytes are in flight to saturate the memory.
WARPS_WANTED = 12
#: The bits of 1.0. As a constant, it would be loaded into a register anew for most weights.
_ONE = 127 << 23


@jit
def _raised(fields: Tensor, index: Const, bits: Const, worth: Const, one: Tensor) -> Tuple:
    """`base + field * 2**worth` as a float, and the base: the power of two whose fraction it is in.

    That takes a mask in place of a slow conversion, and a byte of fields shares one shift.
    """
    at: tl.constexpr = 15 + index * bits % 8
    distance: tl.constexpr = at - index * bits
    moved = fields << distance if distance >= 0 else fields >> -distance
    exponent: tl.constexpr = 23 - at + worth
    raised = moved & ((1 << bits) - 1 << at) | one + (exponent << 23)
    return raised.to(tl.float32, bitcast=True), 1.0 * (1 << exponent)


@jit
def _by_group(x: Tensor) -> Tensor:
    return tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 4, 4)), 2)


@jit
def _packed_sums(
    x: Tensor, step: Tensor, w: Packed, row: Tensor, inner: Tensor, one: Tensor, span: Const
) -> Tensor:
    """A thread takes 32 weights of each row. What the bases add is the same for every row.

    Past the end it takes the last ones again, with no scale, which is cheaper than masking loads.
    """
    groups, lane = inner // 32, tl.arange(0, span // 8)[None, :]
    total = tl.zeros((row.shape[0], span // 32), tl.float32)
    for first in range(0, groups, span // 32):
        own = tl.minimum(first + lane // 4, groups - 1)
        word = tl.max_contiguous((row * groups + own) * 4 + lane % 4, [1, 4])
        low, high = load_words(w, word, None)
        group = first + tl.arange(0, span // 32)[None, :]
        for half in tl.static_range(32 // w.group):
            sums = tl.zeros(low.shape, tl.float32)
            excess, plain = tl.zeros(lane.shape, tl.float32), tl.zeros(lane.shape, tl.float32)
            for nibble in tl.static_range(half * w.group // 4, (half + 1) * w.group // 4):
                values = tl.load(x + (own * 32 + 4 * nibble + lane % 4) * step).to(tl.float32)
                raised, base = _raised(low, nibble, 4, 0, one)
                sums += raised * values
                if w.high is not None:
                    raised, high_base = _raised(high, nibble, w.bits - 4, 4, one)
                    sums, base = sums + raised * values, base + high_base
                excess += (base + w.zero) * values
                plain += values
            number = (row * groups + group) * (32 // w.group) + half
            scale, minimum = load_scales(w, tl.max_contiguous(number, [1, 1]), group < groups)
            total += (_by_group(sums) - _by_group(excess)) * scale
            if w.minimum is not None:
                total += _by_group(plain) * minimum
    return tl.sum(total, 1)


@jit
def _dense_sums(
    x: Tensor, step: Tensor, rows: Tensor, w: Strided, inner: Tensor, span: Const
) -> Tensor:
    total = tl.zeros((rows.shape[0], span), tl.float32)
    for first in range(0, inner, span):
        at = first + tl.arange(0, span)[None, :]
        total += fetch(rows + at * w.strides[-1], at < inner) * fetch(x + at * step, at < inner)
    return tl.sum(total, 1)


@jit
def matvec_kernel(
    x: Strided,
    w: Tuple,
    choices: Strided,
    experts: Tensor,
    fault: Strided,
    ending: Ending,
    product: Product,
    one: Tensor,
    packed: Const,
    height: Const,
    span: Const,
) -> None:
    """w is `Packed` or `Strided`. Rows of x take neighbouring programs, to share it in cache."""
    row, block = tl.program_id(0) % product.rows, tl.program_id(0) // product.rows
    blocks = tl.cdiv(product.columns, height)
    entry, column = block // blocks, block % blocks * height + tl.arange(0, height)
    source = tl.minimum(column, product.columns - 1)[:, None]
    if choices is not None:
        choice = tl.load(along(choices, product.batch, entry, row)).to(tl.int64)
        bad = (choice < 0) | (choice >= experts)
        report(fault, choice, bad)
        source += tl.where(bad, 0, choice).to(tl.int32) * product.columns
    vector = element(x, product.batch, entry, row, 0)
    if packed:
        total = _packed_sums(vector, x.strides[-1], w, source, product.inner, one, span)
    else:
        rows = locate(w, product.batch, entry) + source * w.strides[-2]
        total = _dense_sums(vector, x.strides[-1], rows, w, product.inner, span)
    finish(total, ending, product, entry, row, column)


def matvec(
    queue: Queue,
    x: Array,
    w: Array | Packed,
    ending: Ending,
    product: Product,
    choices: Array = None,
    experts: int | None = None,
) -> None:
    """One warp takes a block of rows, and more share its inner axis only to fill the GPU."""
    vectors, packed = math.prod(product.batch) * product.rows, isinstance(w, Packed)
    if not isinstance(w, Packed) and abs(w.strides[-1]) > abs(w.strides[-2]) > 0:
        height, warps, span = 32, 8, 256
    else:
        height = HEIGHT // 2 if packed and w.high is not None else HEIGHT  # For the registers.
        to_a_warp = queue.driver.warp * (32 if packed else 8)
        wanted = WARPS_WANTED * queue.driver.processors
        lacking = pieces(wanted, vectors * pieces(product.columns, height))
        warps = power_of_two(min(lacking, pieces(product.inner, to_a_warp)), most=8)
        span = warps * to_a_warp
    fault = None if choices is None else queue.device.fault
    queue.launch(
        matvec_kernel,
        vectors * pieces(product.columns, height),
        *(x, w, choices, experts, fault, ending, product, _ONE, packed),
        warps=warps,
        height=height,
        span=span,
    )
