"""What the shared kernels need to know of an instruction set. The defaults suit any processor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias, TypeVar

from kernport.errors import SettingError, unknown
from kernport.settings import settings
from kernport_jit.language import Pointer, Type, Value, add_pairs, i8, i16, i32

T = TypeVar("T")

#: One vector for each row of activations and each panel of weights.
Sums: TypeAlias = list[list[Value]]


class Tile(NamedTuple):
    """The results that stay in registers: so many rows, each of so many vectors."""

    rows: int
    panels: int


@dataclass(frozen=True)
class Dot:
    """One way to multiply small integers. This one widens to 16 bits and adds neighbours.

    A panel of weights has one row of the matrix in each 32-bit lane, so no sum crosses lanes.
    One step takes `depth` neighbouring weights from each of those rows.
    """

    tile: Tile

    depth: ClassVar[int] = 2
    activation: ClassVar[Type] = i16
    #: Whether the weights must be unsigned. The sums then start from a correction for that.
    unsigned: ClassVar[bool] = False

    def operand(self, weights: Value) -> Value:
        """One step's weights, given as bytes, in the form that `step` takes them."""
        return weights.view(i8).to(self.activation)

    def spread(self, activations: Pointer, lanes: int) -> Value:
        """One step's activations, once for each lane."""
        group = Type("uint", self.depth * self.activation.bits)
        return activations.view(group)[0].repeat(lanes).view(self.activation)

    def step(self, sums: Value, weights: Value, activations: Value) -> Value:
        return sums + add_pairs(weights.to(i32) * activations.to(i32))

    def block(self, sums: Sums, panels: Sequence[Sequence[Value]], rows: Sequence[Pointer]) -> Sums:
        """Add each row's product with each panel's operands, exactly, to its 32-bit sums."""
        for index in range(len(panels[0])):
            weights = [panel[index] for panel in panels]
            lanes, sums = weights[0].lanes // self.depth, list(sums)
            for r, row in enumerate(rows):
                x = self.spread(row + index * self.depth, lanes)
                sums[r] = [self.step(s, w, x) for s, w in zip(sums[r], weights, strict=True)]
        return sums


@dataclass(frozen=True)
class Isa:
    """A target for LLVM, and the sizes that suit it. Its `repr` is part of the cache's key."""

    name: str
    triple: str | None = None  # None is this process's own.
    cpu: str = "generic"
    features: tuple[str, ...] = ()
    #: float32 values in a vector.
    lanes: int = 8
    #: Whether there are instructions to convert float16. Without them it takes integer arithmetic.
    converts_halves: bool = False
    float_tile: Tile = Tile(4, 1)  # noqa: RUF009
    attention_tile: Tile = Tile(4, 1)  # noqa: RUF009
    #: Panels that a matrix-vector product reads at once. One stream cannot fill the memory bus.
    streams: int = 4
    #: Turns of `relax` in about a tenth of a millisecond.
    spins: int = 100_000

    def dot(self, bits: int) -> Dot:
        """How to multiply weights of so many bits by activations from -127 to 127."""
        return Dot(Tile(4, 1))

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
