"""What the shared kernels need to know of an instruction set. The defaults suit any processor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from kernport.errors import SettingError, unknown
from kernport.settings import settings
from kernport_jit.kernels.dot import Dot
from kernport_jit.kernels.formats import BlockFormat
from kernport_jit.kernels.packing import FloatPacking, Packing, QuantizedPacking
from kernport_jit.kernels.tiles import Tile
from kernport_jit.kernels.words import IntegerPacking, WordPacking
from kernport_jit.language import (
    Type,
    Value,
    add_each,
    add_lanes,
    constant,
    i8,
    where,
)

T = TypeVar("T")


@dataclass(frozen=True)
class Isa:
    """A target for LLVM, and the sizes that suit it. Its `repr` is part of the cache's key."""

    name: str
    triple: str | None = None  # None is this process's own.
    cpu: str = "generic"
    features: tuple[str, ...] = ()
    abi: str = ""
    #: float32 values in a vector.
    lanes: int = 8
    #: For scalable registers, the one length that the code is right for, in LLVM's units.
    vscale: int | None = None
    #: LLVM's constraint for a register that holds a whole vector, which `pin` needs.
    vector_register: str | None = None
    #: Whether there are instructions to convert float16. Without them it takes integer arithmetic.
    converts_halves: bool = False
    float_tile: Tile = Tile(4, 1)
    #: Other tiles for the product that reads its operands in place, to fit any number of columns.
    direct_tiles: tuple[Tile, ...] = ()
    #: Its rows must divide both 8 and `lanes`.
    attention_tile: Tile = Tile(4, 1)
    #: Panels that a matrix-vector product reads at once. One stream cannot fill the memory bus.
    streams: int = 4
    #: How far ahead of itself each of them fetches.
    prefetch_bytes: int = 1024
    #: Rows in a tile of the product that streams its weights instead of unpacking them into cache.
    few_rows: int = 4
    #: Queries whose sums fit the registers together in decoding.
    queries_together: int = 4
    #: The least cost of a call for which workers are woken. Costs are stated for 8 lanes.
    worth_sharing: int = 5_000
    #: Turns of `relax` in about a tenth of a millisecond.
    spins: int = 100_000

    def dot(self, bits: int) -> Dot:
        """How to multiply weights of so many bits by activations from -127 to 127."""
        return Dot(Tile(4, 1))

    def quantized_packing(self, format: BlockFormat) -> Packing:
        return QuantizedPacking(format, self.lanes, self.dot(format.bits))

    def float_packing(self, element: Type) -> FloatPacking:
        return FloatPacking(element, self.lanes, self.float_tile)

    def word_packing(self, element: Type) -> WordPacking | None:
        """For two operands of this type, if there is a better way than to widen both to float32."""
        # Nine bits, because the activations may be -128 as well.
        return IntegerPacking.of(self.lanes, self.dot(9)) if element == i8 else None

    @property
    def side(self) -> int:
        """The side of the squares in which kernels transpose. Code grows with it, as n log n."""
        return min(self.lanes, 8)

    def sum_each(self, vectors: Sequence[Value]) -> Value:
        """The sum of each of `side` vectors, one in each lane."""
        return add_each([add_lanes(vector, self.side) for vector in vectors])

    def lookup(self, table: Sequence[int], codes: Value) -> Value:
        """`table[code]` in each lane, for 16 bytes. Here each bit of the code chooses a half."""
        choices = [constant(codes.type, entry) for entry in table]
        for bit in 1, 2, 4, 8:
            pairs = zip(choices[1::2], choices[::2], strict=True)
            choices = [where(codes & bit != 0, *pair) for pair in pairs]
        return choices[0]

    def relax(self) -> None:
        """Tell the processor that the thread is spinning."""


def up_to_cap(tiers: Mapping[str, T]) -> list[T]:
    """Of tiers in rising order, those that the `max_isa` setting allows."""
    if (cap := settings().max_isa) is None:
        return list(tiers.values())
    name = cap.lower().replace("-", "").replace("_", "")
    if name not in tiers:
        raise SettingError(f"the max_isa setting (KERNPORT_MAX_ISA): {unknown('tier', cap, tiers)}")
    return list(tiers.values())[: list(tiers).index(name) + 1]
