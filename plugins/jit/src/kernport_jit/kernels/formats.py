"""How each block format unpacks. That is all that the kernels need to know of it."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from kernport_jit.language import Pointer, Span, Type, Value, bf16, concatenate, f16, f32, i32, u8

#: Weights, and activations, that share a scale.
GROUP = 32


class Field(NamedTuple):
    element: Type
    length: int

    @property
    def size(self) -> int:
        return self.element.size * self.length


class BlockFormat(ABC):
    """A weight is `scale * (code - zero)`, where the code is an unsigned number of so many bits."""

    #: The parts of a block, in the order in which GGUF stores them.
    fields: ClassVar[tuple[Field, ...]]
    bits: ClassVar[int]
    zero: ClassVar[int]

    @abstractmethod
    def unpack(self, *fields: list[Value]) -> tuple[Value, list[Value]]:
        """The scale, and the codes in order as vectors of bytes.

        Each field comes cut into pieces along its length. A piece may hold several rows side by
        side, so the arithmetic must treat all lanes alike.
        """

    @property
    def block_bytes(self) -> int:
        return sum(field.size for field in self.fields)

    def read(self, block: Pointer, rows: int, depth: int) -> tuple[Value, list[Value]]:
        """Unpack the blocks of so many rows, stored with their fields interleaved by `depth`."""
        fields = []
        for field in self.fields:
            elements, lanes = block.view(field.element), rows * min(depth, field.length)
            starts = range(0, rows * field.length, lanes)
            fields.append([elements[Span(start, lanes)] for start in starts])
            block = block.after(rows * field.size)
        return self.unpack(*fields)

    def decode(self, block: Pointer) -> Value:
        """The weights of one block as GGUF stores it."""
        scale, codes = self.read(block, 1, GROUP)
        return (concatenate(codes).to(i32) - self.zero).to(f32) * scale

    def __repr__(self) -> str:
        return f"{type(self).__module__}.{type(self).__qualname__}"


class Q4_0(BlockFormat):  # noqa: N801
    fields = Field(f16, 1), Field(u8, 16)
    bits, zero = 4, 8

    def unpack(self, *fields: list[Value]) -> tuple[Value, list[Value]]:
        (scale,), nibbles = fields
        return scale, [pair & 15 for pair in nibbles] + [pair >> 4 for pair in nibbles]


class Q8_0(BlockFormat):  # noqa: N801
    fields = Field(f16, 1), Field(u8, 32)
    bits, zero = 8, 128

    def unpack(self, *fields: list[Value]) -> tuple[Value, list[Value]]:
        (scale,), signed = fields
        return scale, [each + 128 for each in signed]


BLOCK_FORMATS: dict[str, BlockFormat] = {"q4_0": Q4_0(), "q8_0": Q8_0()}

#: Every format that has kernels. A plain one is its element's type.
FORMATS: dict[str, BlockFormat | Type] = {"f32": f32, "f16": f16, "bf16": bf16, **BLOCK_FORMATS}
