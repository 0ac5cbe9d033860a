"""The integer step of quantized products, which is where instruction sets differ most."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import ClassVar

from kernport_jit.kernels.tiles import Sums, Tile
from kernport_jit.language import Pointer, Type, Value, add_pairs, i8, i16, i32, pin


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

    def spreads(self, row: Pointer, lanes: int) -> Iterator[Value]:
        """`spread` for one step after another, each loaded only when it is asked for."""
        return (self.spread(row + start, lanes) for start in count(step=self.depth))

    def step(self, sums: Value, weights: Value, activations: Value) -> Value:
        return sums + add_pairs(weights.to(i32) * activations.to(i32))

    def block(self, sums: Sums, panels: Sequence[Sequence[Value]], rows: Sequence[Pointer]) -> Sums:
        """Add each row's product with each panel's operands, exactly, to its 32-bit sums."""
        lanes = panels[0][0].lanes // self.depth
        return self.steps(sums, panels, [self.spreads(row, lanes) for row in rows])

    def steps(
        self, sums: Sums, panels: Sequence[Sequence[Value]], rows: Sequence[Iterator[Value]]
    ) -> Sums:
        for index in range(len(panels[0])):
            weights, sums = [panel[index] for panel in panels], list(sums)
            for r, x in enumerate(map(next, rows)):
                sums[r] = [pin(self.step(s, w, x)) for s, w in zip(sums[r], weights, strict=True)]
        return sums
