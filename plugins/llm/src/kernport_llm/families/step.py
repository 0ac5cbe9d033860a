"""What a network is told about one pass."""

from typing import NamedTuple

from kernport import Array


class Step(NamedTuple):
    """Networks are traced, so all that changes from one pass to the next comes in arrays."""

    ids: Array  # (sequences, tokens)
    positions: Array  # (sequences, 1, tokens), and so their rows in the cache
    lengths: Array  # (sequences,), how many rows of the cache count once these tokens are in it
    cos: Array  # (sequences, 1, tokens, pairs)
    sin: Array
