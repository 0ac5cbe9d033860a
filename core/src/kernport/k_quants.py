"""Writes Q4_K, Q5_K and Q6_K, which `gguf.quants` can only read.

A block of 256 weights has a float16 unit, and each group in it a small integer code. A weight is
`unit * code * level`, and in Q4_K and Q5_K less an offset, which has a unit and codes of its own.

A group is so short that its error is a jagged function of its step: a lucky step puts most weights
close to a level, and rounding that step afterwards spoils the luck. So the search tries the codes
themselves, and measures each by the error that a reader would see.

Rows that do not split into 256s get Q5_0 in place of Q4_K, so the same search serves that too.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernport.formats import FORMATS

# float32 and uint8 throughout, though NumPy's annotations widen them beside a Python number.
Floats = NDArray[np.floating]
Bytes = NDArray[np.integer]

_WEIGHTS_AT_ONCE = 1 << 16  # so that the search stays in the cache

# How far inside a group's least and greatest weights to try the end levels, in steps.
_MARGINS = (-0.5, -0.25, 0.0, 0.25, 0.5)
# The levels at which to try a group's largest weight, where the lowest is -32 or -16.
_Q6_PEAKS = np.linspace(-32.4, -26.1, 15).tolist()
_Q5_PEAKS = np.linspace(-16.6, -14, 14).tolist()


def encode(rows: Floats, format: str) -> NDArray[np.uint8]:
    layout = FORMATS[format]
    blocks = rows.reshape(-1, layout.block)
    encoded = np.empty((len(blocks), layout.block_bytes), np.uint8)
    count = _WEIGHTS_AT_ONCE // layout.block
    with np.errstate(all="ignore"):  # A block with a NaN gets NaN for its unit.
        for start in range(0, len(blocks), count):
            part = slice(start, start + count)
            encoded[part] = np.hstack(ENCODERS[format](blocks[part]))
    return encoded.reshape(*rows.shape[:-1], layout.row_bytes(rows.shape[-1]))


class _Search:
    """Keeps the best step and offset that each group has been offered.

    Weights are held as (place in group, group, block), so that every loop is over the long axis.
    Large weights matter more to a model: `emphasis` is how much more the error of a usual weight
    counts than that of a zero. Its values were chosen by the KL divergence of real models.
    """

    def __init__(
        self, blocks: Floats, group: int, lowest: int, highest: int, emphasis: float
    ) -> None:
        self.x = np.ascontiguousarray(blocks.reshape(len(blocks), -1, group).T)
        self._range = np.float32(lowest), np.float32(highest)
        squares = np.square(self.x)
        self._importance = 1 + emphasis * squares * _inverse(squares.mean(0))
        self._least_error = np.full(self.x.shape[1:], np.inf, np.float32)
        self.step, self.offset = np.zeros((2, *self.x.shape[1:]), np.float32)

    def offer(self, step: Floats, offset: Floats | None = None) -> None:
        target = self.x if offset is None else self.x + offset
        miss = self._nearest(target, step)
        miss *= step
        miss -= target
        error = np.einsum("igb,igb->gb", np.square(miss, out=miss), self._importance)
        better = error < self._least_error
        self._least_error = np.fmin(error, self._least_error)
        self.step = np.where(better, step, self.step)
        if offset is not None:
            self.offset = np.where(better, offset, self.offset)

    def levels(self) -> Floats:
        return self._nearest(self.x + self.offset, self.step)

    def stored_levels(self) -> Bytes:
        """(block, weight), counted from the lowest."""
        levels = (self.levels() - self._range[0]).astype(np.uint8)
        return levels.T.reshape(levels.shape[-1], -1)

    def line(self) -> tuple[Floats, Floats]:
        """The step and offset that would suit the present levels best, by least squares."""
        share, levels = self._importance / self._importance.sum(0), self.levels()
        centre = (share * levels).sum(0)
        levels -= centre
        pull = share * levels
        step = (pull * self.x).sum(0) * _inverse((pull * levels).sum(0))
        return step, step * centre - (share * self.x).sum(0)

    def _nearest(self, target: Floats, step: Floats) -> Floats:
        levels = target * _inverse(step)
        np.rint(levels.clip(*self._range, out=levels), out=levels)
        return levels


def _with_offsets(blocks: Floats, highest: int) -> tuple[list[Bytes], Bytes]:
    """The fields that Q4_K and Q5_K start with, and the levels."""
    search = _Search(blocks, 32, 0, highest, emphasis=0.25)
    least, greatest = np.minimum(search.x.min(0), 0), search.x.max(0)
    width = (greatest - least) / highest
    # Codes go up to 63, so the widest group too has room to try longer steps.
    step_unit, offset_unit = _unit(width.max(0) / 61), _unit(-least.min(0) / 61)

    def snapped(value: Floats, unit: Floats, rounding: np.ufunc = np.rint) -> Floats:
        return unit * _code(value, unit, 0, 63, rounding)

    for below in _MARGINS:
        offset = snapped(-least - below * width, offset_unit)
        for above in _MARGINS:
            search.offer(snapped((greatest + offset) / (highest + above), step_unit), offset)
    step, offset = search.line()
    for one_way, other_way in product((np.floor, np.ceil), repeat=2):
        search.offer(snapped(step, step_unit, one_way), snapped(offset, offset_unit, other_way))

    # The first four codes of each kind have a byte each, whose spare bits top up the other four.
    steps = _code(search.step, step_unit, 0, 63).T.astype(np.uint8)
    offsets = _code(search.offset, offset_unit, 0, 63).T.astype(np.uint8)
    fields = [_half_bytes(step_unit), _half_bytes(offset_unit)]
    fields += [codes[:, :4] | codes[:, 4:] >> 4 << 6 for codes in (steps, offsets)]
    return [*fields, steps[:, 4:] & 15 | offsets[:, 4:] << 4], search.stored_levels()


def _q4_k(blocks: Floats) -> list[Bytes]:
    fields, levels = _with_offsets(blocks, 15)
    return [*fields, _packed(levels, 4, 32)]


def _q5_k(blocks: Floats) -> list[Bytes]:
    fields, levels = _with_offsets(blocks, 31)
    return [*fields, _packed(levels >> 4, 1, 32), _packed(levels & 15, 4, 32)]


def _q6_k(blocks: Floats) -> list[Bytes]:
    search = _Search(blocks, 16, -32, 31, emphasis=3)
    peak = _largest(search.x)
    unit = _unit(_largest(peak) / (128 * 29))  # Code -128 puts the largest weight at level -29.
    for level in _Q6_PEAKS:
        search.offer(unit * _code(peak / level, unit, -128, 127))

    codes = _code(search.step, unit, -128, 127).T.astype(np.int8).view(np.uint8)
    levels = search.stored_levels()
    return [_packed(levels & 15, 4, 64), _packed(levels >> 4, 2, 32), codes, _half_bytes(unit)]


def _q5_0(blocks: Floats) -> list[Bytes]:
    search = _Search(blocks, 32, -16, 15, emphasis=1)
    peak = _largest(search.x)
    for level in _Q5_PEAKS:
        search.offer(_unit(peak / level))
    step, levels = np.where(np.isfinite(peak), search.step, peak)[0], search.stored_levels()
    return [_half_bytes(step), _packed(levels >> 4, 1, 1), _packed(levels & 15, 4, 16)]


ENCODERS: dict[str, Callable[[Floats], list[Bytes]]] = {
    "q4_k": _q4_k,
    "q5_k": _q5_k,
    "q6_k": _q6_k,
    "q5_0": _q5_0,
}


def _largest(x: Floats) -> Floats:
    """Along the first axis, the value that is farthest from zero."""
    least, greatest = x.min(0), x.max(0)
    largest: Floats = np.where(greatest > -least, greatest, least)
    return largest


def _unit(value: Floats) -> Floats:
    """As float16, rounded away from zero: a small unit has few digits, and must still reach."""
    half = value.astype(np.float16)
    half.view(np.uint16)[abs(half) < abs(value)] += 1
    return half.astype(np.float32)


def _code(value: Floats, unit: Floats, low: int, high: int, rounding: Any = np.rint) -> Floats:
    codes: Floats = rounding(value * _inverse(unit))
    return codes.clip(np.float32(low), np.float32(high))


def _inverse(x: Floats) -> Floats:
    return np.where(x == 0, x, 1 / x)


def _half_bytes(unit: Floats) -> Bytes:
    return unit.astype(np.float16)[:, None].view(np.uint8)


def _packed(values: Bytes, bits: int, run: int) -> Bytes:
    """Runs of `run` values share `run` bytes, the first run in their lowest bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    runs = values.reshape(len(values), -1, len(shifts), run) << shifts
    packed: Bytes = np.bitwise_or.reduce(runs, axis=2)
    return packed.reshape(len(values), -1)
