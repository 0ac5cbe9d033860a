"""Rotary position embedding: the angles, and the ways to stretch them over a longer context."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

Frequencies = NDArray[np.float64]
Scaling = Callable[[Frequencies], Frequencies]


@dataclass(frozen=True, eq=False)
class Rope:
    width: int  # how many of a head's values turn
    base: float
    interleaved: bool  # whether a pair is two neighbours, or one from each half of the width
    scaling: Scaling = np.asarray
    magnitude: float = 1
    #: longrope turns all of a sequence by another scaling, once it has more tokens than `reach`.
    long_scaling: Scaling | None = None
    reach: float = math.inf

    @cached_property
    def frequencies(self) -> Frequencies:
        """Radians per position for each pair: (2, pairs), within reach and beyond it."""
        plain = self.base ** -(np.arange(0, self.width, 2) / self.width)
        return np.stack([self.scaling(plain), (self.long_scaling or self.scaling)(plain)])

    def rotations(
        self, positions: NDArray[np.int32], long: ArrayLike = False
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Cosines and sines, (..., pairs). The angles need float64 in a long context.

        `long` says whether the sequence is beyond reach, and broadcasts to the positions.
        """
        angles = positions[..., None] * self.frequencies[np.asarray(long, np.intp)]
        cos, sin = self.magnitude * np.cos(angles), self.magnitude * np.sin(angles)
        return cos.astype(np.float32), sin.astype(np.float32)


def linear(factor: float | NDArray[np.floating]) -> Scaling:
    """Slow every pair by `factor`, or each by its own."""
    return lambda frequencies: frequencies / factor


def llama3(factor: float, low: float, high: float, original_context: int) -> Scaling:
    """Slow the pairs that turn under `low` times in the original context, and none over `high`."""

    def scale(frequencies: Frequencies) -> Frequencies:
        turns = frequencies * original_context / (2 * np.pi)
        return frequencies * np.interp(turns, [low, high], [1 / factor, 1])

    return scale


def yarn(
    factor: float, low: float, high: float, original_context: int, base: float, whole: bool
) -> Scaling:
    """As `llama3`, but the ramp is even in the index of a pair, and may end on `whole` indices."""

    def scale(frequencies: Frequencies) -> Frequencies:
        pairs, radians = len(frequencies), 2 * np.pi * np.array([high, low])
        first, last = pairs * np.log(original_context / radians) / np.log(base)
        if whole:
            first, last = np.floor(first), np.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        slowed = np.clip((np.arange(pairs) - first) / max(last - first, 1e-3), 0, 1)
        scaled: Frequencies = frequencies * (1 - slowed + slowed / factor)
        return scaled

    return scale


def yarn_magnitude(factor: float, weight: float = 1) -> float:
    return 1 + weight * math.log(max(factor, 1)) / 10


def longrope_magnitude(factor: float, original_context: int) -> float:
    return math.sqrt(1 + math.log(max(factor, 1), max(original_context, 2)))
