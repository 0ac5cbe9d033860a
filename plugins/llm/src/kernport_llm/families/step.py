"""What a network is told about one pass."""

from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from kernport import Array
from kernport_llm.config import Config


class Step(NamedTuple):
    """Networks are traced, so all that changes from one pass to the next comes in arrays."""

    ids: Array  # (sequences, tokens)
    positions: Array  # (sequences, 1, tokens), and so their rows in the cache
    lengths: Array  # (sequences,), how many rows of the cache count once these tokens are in it
    angles: tuple[tuple[Array, Array], ...]  # each rope's cos and sin (sequences, 1, tokens, pairs)
    offsets: Array | None  # for ALiBi, of each row from the last token: (sequences, 1, 1, capacity)

    @classmethod
    def of(
        cls,
        config: Config,
        ids: NDArray[np.int32],
        positions: NDArray[np.int32],
        long: NDArray[np.bool_],
        capacity: int,
    ) -> Self:
        """`positions` has the shape of `ids`. `long` marks the sequences beyond rope's reach."""
        positions, last = positions[:, None], positions[:, -1]
        angles = tuple(rope.rotations(positions, long[:, None, None]) for rope in config.ropes)
        offsets = None
        if config.alibi:
            offsets = (np.arange(capacity) - last[:, None, None, None]).astype(np.float32)
        return cls(ids, positions, last + 1, angles, offsets)


class Network(Protocol):
    def __call__(self, step: Step, cache: Array, outputs: int) -> Array:
        """Add the step's tokens to the cache, and give logits for the last `outputs` of them."""
