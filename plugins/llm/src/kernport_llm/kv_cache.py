"""The keys and values of the tokens that a model has read."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

import kernport as kp
from kernport_llm.config import Config

SMALLEST = 256  # tokens
MOST_IDLE = 4  # caches


class KVCache:
    """Keys and values: float16 (layers, 2, sequences, kv_heads, capacity, head_width).

    For longrope, `history` has the token that each row came from, and `long` says for each sequence
    whether its keys were turned for a length beyond reach: 0, 1, or -1 while that is changing.

    A cache of one sequence also knows its `ids`, the backends that computed them, and the last
    prompt with the logits after it.
    """

    def __init__(
        self, config: Config, device: kp.Device, sequences: int = 1, tokens: int = 0
    ) -> None:
        self._config, self._device, self._sequences = config, device, sequences
        self.array = self._allocate(tokens)
        self.history = np.zeros((sequences, self.capacity), np.int32)
        self.long = np.zeros(sequences, np.int8)
        self.ids: list[int] = []
        self.route: object = None
        self.prompt: tuple[list[int], NDArray[np.float32]] | None = None

    @property
    def capacity(self) -> int:
        return int(self.array.shape[-2])

    def reserve(self, tokens: int, used: int) -> None:
        """Make room for `tokens` in all, and keep the first `used`.

        Doubling keeps moves, and so new recordings, rare.
        """
        if tokens > self.capacity:
            larger = self._allocate(tokens)
            larger[..., :used, :] = self.array[..., :used, :]
            added = larger.shape[-2] - self.history.shape[1]
            self.history = np.pad(self.history, [(0, 0), (0, added)])
            self.array = larger

    def take(self, sequence: int, single: "KVCache") -> None:
        used = np.s_[..., : len(single.ids), :]
        self.array[:, :, sequence : sequence + 1][used] = single.array[used]
        self.history[sequence, : len(single.ids)] = single.ids
        self.long[sequence] = single.long[0]

    def _allocate(self, tokens: int) -> kp.Array:
        config, capacity = self._config, 1 << (max(tokens, SMALLEST) - 1).bit_length()
        shape = (config.layers, 2, self._sequences, config.kv_heads, capacity, config.head_width)
        return self._device.empty(shape, np.float16)


class CachePool:
    """Lends each live run a cache of its own, and keeps used ones, which are already recorded."""

    def __init__(self, config: Config, device: kp.Device) -> None:
        self._config = config
        self._device = device
        self._idle: deque[KVCache] = deque(maxlen=MOST_IDLE)

    @contextmanager
    def borrow(self, keep: bool = False) -> Iterator[KVCache]:
        """An empty cache, or with `keep` one that may still hold the last run's tokens."""
        try:
            cache = self._idle.pop()  # atomic, as `append` is, so threads need no lock
        except IndexError:
            cache = KVCache(self._config, self._device)
        if not keep:
            cache.ids, cache.route, cache.prompt = [], None, None
        try:
            yield cache
        finally:
            self._idle.append(cache)
