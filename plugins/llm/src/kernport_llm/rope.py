"""Rotary position embedding: the angles, and the ways to stretch them over a longer context."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Frequencies = NDArray[np.float64]
Scaling = Callable[[Frequencies], Frequencies]


@dataclass(frozen=True)
class Rope:
    width: int
    base: float
    scaling: Scaling
    interleaved: bool  # whether a pair is two neighbours, or one from each half of the head

    @cached_property
    def frequencies(self) -> Frequencies:
        """Radians per position, for each pair."""
        return self.scaling(self.base ** -(np.arange(0, self.width, 2) / self.width))

    def rotations(
        self, positions: NDArray[np.int32]
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Cosines and sines, (..., pairs). The angles need float64 in a long context."""
        angles = positions[..., None] * self.frequencies
        return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def linear(factor: float | NDArray[np.float32]) -> Scaling:
    """Slow every pair by `factor`, or each by its own."""
    return lambda frequencies: frequencies / factor


def llama3(factor: float, low: float, high: float, original_context: int) -> Scaling:
    """Slow the pairs that turn under `low` times in the original context, and none over `high`."""

    def scale(frequencies: Frequencies) -> Frequencies:
        turns = frequencies * original_context / (2 * np.pi)
        return frequencies * np.interp(turns, [low, high], [1 / factor, 1])

    return scale
