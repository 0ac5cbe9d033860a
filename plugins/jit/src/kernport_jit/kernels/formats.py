"""How each block format unpacks. That is all that the kernels need to know of it."""

import os
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from kernport_jit.language import (
    Pointer,
    Type,
    Value,
    as_value,
    bf16,
    concatenate,
    constant,
    f16,
    f32,
    i8,
    i32,
    split,
    target,
    u8,
    u32,
    where,
)

#: Activations that share a scale.
GROUP = 32
#: The entries of a table that `Isa.lookup` takes.
MAX_LEVELS = 16


class Block(NamedTuple):
    """A weight is `scale * subscale * (level - zero) + offset * suboffset`.

    Its level is its code, or the format's `levels[code]`. Subscales and suboffsets are signed
    bytes, one for each `span` weights.
    """

    scale: Value
    #: Bytes, one vector for each group.
    codes: list[Value]
    offset: Any = None
    subscales: Any = None
    suboffsets: Any = None


class BlockFormat(ABC):
    #: The parts of a block, in the order in which GGUF stores them.
    fields: tuple[Type, ...]
    #: How many bits a level has, and the level that stands for zero.
    bits: int
    zero: float = 0
    levels: tuple[int, ...] | None = None
    #: Groups in a block.
    groups: int = 1
    span: int = GROUP
    has_offset: bool = False
    #: A type that holds the scale and the offset exactly.
    scale_type: Type = f16

    @abstractmethod
    def unpack(self, *fields: Value) -> Block: ...

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def code_bits(self) -> int:
        return self.bits if self.levels is None else max(len(self.levels) - 1, 1).bit_length()

    @property
    def has_subscales(self) -> bool:
        return self.groups > 1

    @property
    def block_bytes(self) -> int:
        return sum(field.size for field in self.fields)

    def read(self, block: Pointer) -> Block:
        fields = []
        for field in self.fields:
            fields.append(block.view(field.times(1)).load(field.lanes))
            block = block.after(field.size)
        return self.unpack(*fields)

    def level(self, codes: Value) -> Value:
        if self.levels is None:
            return codes
        return target().lookup((*self.levels, *[0] * MAX_LEVELS)[:MAX_LEVELS], codes)

    def decode(self, stored: Pointer) -> list[Value]:
        """The weights of one block, in runs of `span`."""
        block, weights = self.read(stored), []
        runs = [run for codes in block.codes for run in split(self.level(codes), self.span)]
        for index, levels in enumerate(runs):
            scale, offset = block.scale, block.offset
            if self.has_subscales:
                scale *= block.subscales[index].to(f32)
                offset = offset * block.suboffsets[index].to(f32) if self.has_offset else None
            weight = (levels.to(i32).to(f32) - self.zero) * scale
            weights.append(weight + offset if self.has_offset else weight)
        return weights

    def __repr__(self) -> str:
        """Part of the cache's key. A plugin's class may be edited, or serve several formats."""
        name = f"{type(self).__module__}.{type(self).__qualname__}"
        if type(self).__module__ == __name__:
            return name
        from kernport_jit.cache import source_digest

        declared = self.name, self.fields, self.bits, self.zero, self.levels, self.span, vars(self)
        return f"{name}{declared}@{source_digest(type(self)) or os.urandom(16).hex()}"


def _bytes(count: int) -> Type:
    return u8.times(count)


def _cut(packed: Value, bits: int, run: int | None = None) -> Value:
    """Fields of so many bits. Each run of bytes gives its lowest fields first, then the next."""
    runs = split(packed, run or packed.lanes)
    return concatenate([each >> at & (1 << bits) - 1 for each in runs for at in range(0, 8, bits)])


def _cut_in_place(packed: Value, bits: int) -> Value:
    """Fields of so many bits, in their order in a little-endian number."""
    lanes = range(packed.lanes * 8 // bits)
    shifts = constant(_bytes(len(lanes)), [lane * bits % 8 for lane in lanes])
    return packed.shuffle(lane * bits // 8 for lane in lanes) >> shifts & (1 << bits) - 1


def _groups(codes: Value) -> list[Value]:
    return split(codes, GROUP)


# ruff: noqa: N801  The formats keep the names that GGUF gives them.


class Q4_0(BlockFormat):
    fields, bits, zero = (f16, _bytes(16)), 4, 8

    def unpack(self, *fields: Value) -> Block:
        scale, nibbles = fields
        return Block(scale, [_cut(nibbles, 4)])


class Q4_1(BlockFormat):
    fields, bits, has_offset = (f16, f16, _bytes(16)), 4, True

    def unpack(self, *fields: Value) -> Block:
        scale, offset, nibbles = fields
        return Block(scale, [_cut(nibbles, 4)], offset)


class Q5_0(BlockFormat):
    fields, bits, zero = (f16, _bytes(4), _bytes(16)), 5, 16

    def unpack(self, *fields: Value) -> Block:
        scale, high, low = fields
        return Block(scale, [_cut(low, 4) | _cut_in_place(high, 1) << 4])


class Q5_1(BlockFormat):
    fields, bits, has_offset = (f16, f16, _bytes(4), _bytes(16)), 5, True

    def unpack(self, *fields: Value) -> Block:
        scale, offset, high, low = fields
        return Q5_0().unpack(scale, high, low)._replace(offset=offset)


class Q8_0(BlockFormat):
    fields, bits, zero = (f16, _bytes(32)), 8, 128

    def unpack(self, *fields: Value) -> Block:
        scale, signed = fields
        return Block(scale, [signed + 128])


class Q2_K(BlockFormat):
    fields, bits, groups, span, has_offset = (_bytes(16), _bytes(64), f16, f16), 2, 8, 16, True

    def unpack(self, *fields: Value) -> Block:
        pairs, codes, scale, offset = fields
        subscales, suboffsets = split(_cut(pairs, 4).view(i8), 16)
        return Block(scale, _groups(_cut(codes, 2, 32)), -offset, subscales, suboffsets)


class Q3_K(BlockFormat):
    fields = _bytes(32), _bytes(64), _bytes(8), _bytes(4), f16
    bits, zero, groups, span = 3, 4, 8, 16

    def unpack(self, *fields: Value) -> Block:
        high, low, subscales_low, subscales_high, scale = fields
        subscales = (_cut(subscales_low, 4) | _cut(subscales_high, 2) << 4).view(i8) - 32
        return Block(scale, _groups(_cut(low, 2, 32) | _cut(high, 1) << 2), None, subscales)


class Q4_K(BlockFormat):
    fields = f16, f16, _bytes(4), _bytes(4), _bytes(4), _bytes(128)
    bits, groups, has_offset = 4, 8, True

    def unpack(self, *fields: Value) -> Block:
        """Of each eight 6-bit numbers, four have a byte, and lend its top bits to the rest."""
        scale, offset, *first_fours, last_fours, nibbles = fields
        subscales, suboffsets = (
            concatenate([first & 63, low | first >> 6 << 4]).view(i8)
            for first, low in zip(first_fours, split(_cut(last_fours, 4), 4), strict=True)
        )
        return Block(scale, _groups(_cut(nibbles, 4, 32)), -offset, subscales, suboffsets)


class Q5_K(BlockFormat):
    fields = f16, f16, _bytes(4), _bytes(4), _bytes(4), _bytes(32), _bytes(128)
    bits, groups, has_offset = 5, 8, True

    def unpack(self, *fields: Value) -> Block:
        *scales, high, low = fields
        block = Q4_K().unpack(*scales, low)
        return block._replace(codes=_groups(concatenate(block.codes) | _cut(high, 1) << 4))


class Q6_K(BlockFormat):
    fields, bits, zero, groups, span = (_bytes(128), _bytes(64), i8.times(16), f16), 6, 32, 8, 16

    def unpack(self, *fields: Value) -> Block:
        low, high, subscales, scale = fields
        return Block(scale, _groups(_cut(low, 4, 64) | _cut(high, 2, 32) << 4), None, subscales)


class IQ4_NL(Q4_0):
    bits, zero = 8, 128
    levels = 1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241


class IQ4_XS(BlockFormat):
    fields = f16, _bytes(2), _bytes(4), _bytes(128)
    bits, zero, levels, groups = IQ4_NL.bits, IQ4_NL.zero, IQ4_NL.levels, 8

    def unpack(self, *fields: Value) -> Block:
        scale, high, low, nibbles = fields
        subscales = (_cut_in_place(low, 4) | _cut_in_place(high, 2) << 4).view(i8) - 32
        return Block(scale, _groups(_cut(nibbles, 4, 16)), None, subscales)


class MXFP4(BlockFormat):
    """Codes are 4-bit floats. Doubled they are whole, so the scale is 2 ** (exponent - 128)."""

    fields, bits, zero, scale_type = (u8, _bytes(16)), 5, 16, bf16
    levels = tuple(16 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))

    def unpack(self, *fields: Value) -> Block:
        exponent, nibbles = fields[0].to(u32), fields[1]
        subnormal = as_value(1 << 21, u32) << (exponent & 1)
        return Block(
            where(exponent < 2, subnormal, exponent - 1 << 23).view(f32), [_cut(nibbles, 4)]
        )


_BLOCKS = Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4

#: Every format that has kernels. A plain one is its element's type.
FORMATS: dict[str, BlockFormat | Type] = {"f32": f32, "f16": f16, "bf16": bf16, "i8": i8}
FORMATS |= {format.name: format for format in (each() for each in _BLOCKS)}
