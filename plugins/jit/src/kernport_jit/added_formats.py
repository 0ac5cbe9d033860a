"""Block formats that plugins teach the kernels, through the hook `kernport_block_formats`.

The kernels know a narrow kind of format: unsigned levels round a zero, and a scale that fits its
type. A plugin's is unpacked on random blocks to see what it gives, and restated in those terms.
"""

from importlib.util import find_spec
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

import kernport as kp
from kernport.formats import find_format
from kernport.once import once
from kernport.plugins import collect
from kernport_jit.kernel import Kernel
from kernport_jit.kernels.formats import FORMATS, GROUP, MAX_LEVELS, Block, BlockFormat
from kernport_jit.language import Array, Span, Type, Value, bf16, constant, f16, f32, i8, u8

_SAMPLES = 1024
_LEAST_SPAN = 16


def has_kernels(name: str) -> bool:
    _add_formats()
    return name in FORMATS


@once
def _add_formats() -> None:
    if find_spec("llvmlite"):  # Prebuilt kernels are for no other formats.
        FORMATS.update({x.name: x for x in collect("kernport_block_formats", _restate, FORMATS)})


class _Sample(NamedTuple):
    """The fields of many `Block`s, as float32. One that the format does not give is None."""

    scale: kp.Array
    codes: kp.Array
    offset: kp.Array | None
    subscales: kp.Array | None
    suboffsets: kp.Array | None


class Restated(BlockFormat):
    def __init__(self, offer: BlockFormat, sample: _Sample) -> None:
        self._offer, self.fields, self.groups = offer, offer.fields, offer.groups
        low, high = _range_of_levels(offer, sample.codes)
        self.bits = max((high - low).bit_length(), 1)
        is_whole = offer.zero == round(offer.zero)
        is_centred = is_whole and -128 <= low - offer.zero <= high - offer.zero < 128
        self._shift = 128 - round(offer.zero) if self.bits == 8 and is_centred else -low
        self.zero = round(offer.zero + self._shift) if is_whole else offer.zero + self._shift
        if offer.levels is not None:
            self.levels = tuple(int(level) + self._shift for level in offer.levels)
        # Where integer arithmetic cannot take the zero out, an offset does.
        is_inside = is_centred and 0 <= self.zero < 1 << self.bits
        self.has_offset = sample.offset is not None or not is_inside
        self._has_subscales = sample.subscales is not None or sample.suboffsets is not None
        self.span = min(offer.span, GROUP) if self._has_subscales else GROUP
        numbers = [each for each in (sample.scale, sample.offset) if each is not None]
        self.scale_type = _type_that_holds(np.concatenate(numbers))

    @property
    def name(self) -> str:
        return self._offer.name.lower()

    @property
    def has_subscales(self) -> bool:
        return self._has_subscales

    def unpack(self, *fields: Value) -> Block:
        block, weights = self._offer.unpack(*fields), self.groups * GROUP
        shift = self._shift % 256 if self.levels is None else 0

        def per_span(numbers: Value | None) -> Value:
            if numbers is None:
                return constant(i8.times(weights // self.span), 1)
            return numbers.to(i8).shuffle(
                x // self._offer.span for x in range(0, weights, self.span)
            )

        return Block(
            block.scale.to(f32),
            [codes.view(u8) + shift for codes in block.codes],
            constant(f32, 0) if block.offset is None else block.offset.to(f32),
            per_span(block.subscales),
            per_span(block.suboffsets),
        )

    def __repr__(self) -> str:
        return f"Restated({self._offer!r})"


def _restate(offer: object) -> Restated:
    if not isinstance(offer, BlockFormat):
        raise kp.DTypeError(f"{offer!r} is not an instance of kernport_jit.BlockFormat")
    stored = find_format(offer.name)
    found, wanted = (offer.groups * GROUP, offer.block_bytes), (stored.block, stored.block_bytes)
    if found != wanted:
        raise kp.ShapeError(f"a block of {offer.name} has (weights, bytes) {wanted}, not {found}")
    if reason := _flaw_in_declaration(offer) or _flaw_in_values(offer, sample := _sample(offer)):
        raise kp.Unsupported(f"the kernels cannot take {offer.name}: {reason}")
    return Restated(offer, sample)


def _flaw_in_declaration(format: BlockFormat) -> str | None:
    span, levels = format.span, format.levels
    if format.bits not in range(1, 9):
        return f"bits must be from 1 to 8, not {format.bits}"
    if not isinstance(format.zero, Real) or not abs(format.zero) < 1 << 16:
        return f"zero must be a number near its levels, not {format.zero!r}"
    if (span != _LEAST_SPAN and span % GROUP) or span < 1 or format.groups * GROUP % span:
        return f"span must be {_LEAST_SPAN} or a multiple of {GROUP} that divides a block"
    if levels is not None and not 0 < len(levels) <= MAX_LEVELS:
        return f"there must be 1 to {MAX_LEVELS} levels, not {len(levels)}"
    if levels is not None and not (
        all(x % 1 == 0 for x in levels) and np.ptp([*map(float, levels)]) < 256
    ):
        return "its levels must be whole numbers at most 255 apart; put any factor in the scale"
    return None


def _flaw_in_values(format: BlockFormat, sample: _Sample) -> str | None:
    if format.has_offset and sample.offset is None:
        return "has_offset is set, but unpack gives no offset"
    if sample.offset is None and sample.suboffsets is not None:
        return "unpack gives suboffsets, but no offset"
    for name in "subscales", "suboffsets":
        numbers = getattr(sample, name)
        if numbers is not None and not np.isin(numbers, range(-128, 128)).all():
            return f"its {name} must be whole numbers from -128 to 127"
    return None


def _range_of_levels(format: BlockFormat, codes: kp.Array) -> tuple[int, int]:
    """That which is declared, and any code outside it as well."""
    if format.levels is not None:
        return int(min(format.levels)), int(max(format.levels))
    low = -(1 << format.bits - 1) if codes.min() < 0 else 0
    return min(low, int(codes.min())), max(low + (1 << format.bits) - 1, int(codes.max()))


@np.errstate(over="ignore", invalid="ignore")
def _type_that_holds(numbers: kp.Array) -> Type:
    numbers = numbers[~np.isnan(numbers)]
    if (numbers.astype(np.float16) == numbers).all():
        return f16
    return f32 if (numbers.view(np.uint32) & 0xFFFF).any() else bf16


def _sample(format: BlockFormat) -> _Sample:
    from kernport_jit.backend import Portable

    blocks = np.random.default_rng(0).integers(0, 256, (_SAMPLES, format.block_bytes), np.uint8)
    blocks[:256] = np.arange(256)[:, None]
    fields = [np.zeros((_SAMPLES, lanes), np.float32) for lanes in _lanes(format)]
    batch, is_given = Portable().recording(), np.zeros(len(fields), np.uint8)
    batch.launch(_unpack_block, _SAMPLES, _SAMPLES, format, blocks, is_given, *fields)
    batch.replay()
    return _Sample(*(x if flag else None for x, flag in zip(fields, is_given, strict=True)))


def _lanes(format: BlockFormat) -> tuple[int, ...]:
    """Of each field of a `Block`."""
    weights = format.groups * GROUP
    return 1, weights, 1, weights // format.span, weights // format.span


@Kernel
def _unpack_block(
    task: Value, format: BlockFormat, blocks: Array, is_given: Array, *fields: Array
) -> None:
    block: Any = format.read(blocks.row(task))
    types = [codes.type for codes in block.codes]
    if len(types) != format.groups or not {*types} <= {u8.times(GROUP), i8.times(GROUP)}:
        raise kp.ShapeError(f"{format.name} must unpack {format.groups} vectors of {GROUP} bytes")
    for at, (name, field, lanes) in enumerate(
        zip(Block._fields, fields, _lanes(format), strict=True)
    ):
        if (given := getattr(block, name)) is None and name != "scale":
            continue
        parts = given if name == "codes" else [given]
        if not all(isinstance(x, Value) and x.lanes * len(parts) == lanes for x in parts):
            raise kp.ShapeError(f"the {name} of {format.name} must be a Value of {lanes} lanes")
        is_given.data[at] = 1
        for index, part in enumerate(parts):
            field.row(task)[Span(index * part.lanes, part.lanes)] = part.to(f32)
