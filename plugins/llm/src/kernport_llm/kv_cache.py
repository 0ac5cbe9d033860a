"""The keys and values of the tokens that a model has read."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

import kernport as kp
from kernport_llm.checkpoint import Config

SMALLEST = 256  # tokens
MOST_IDLE = 4  # caches


class KVCache:
    """One sequence's keys and values: float16 (layers, 2, 1, kv_heads, capacity, head_width)."""

    def __init__(self, config: Config, device: kp.Device) -> None:
        self._config = config
        self._device = device
        self.length = 0
        self.array = self._allocate(SMALLEST)

    @property
    def capacity(self) -> int:
        return int(self.array.shape[-2])

    def reserve(self, tokens: int) -> None:
        """Make room for `tokens` in all. Doubling keeps moves, and so new recordings, rare."""
        if tokens <= self.capacity:
            return
        larger = self._allocate(1 << (tokens - 1).bit_length())
        if self.length:
            used = np.s_[..., : self.length, :]
            kp.copy(self.array[used], out=larger[used])
        self.array = larger

    def _allocate(self, capacity: int) -> kp.Array:
        config = self._config
        shape = (config.layers, 2, 1, config.kv_heads, capacity, config.head_width)
        return self._device.empty(shape, np.float16)


class CachePool:
    """Lends each live run a cache of its own, and keeps used ones, which are already recorded."""

    def __init__(self, config: Config, device: kp.Device) -> None:
        self._config = config
        self._device = device
        self._idle: deque[KVCache] = deque(maxlen=MOST_IDLE)

    @contextmanager
    def borrow(self) -> Iterator[KVCache]:
        try:
            cache = self._idle.pop()  # atomic, as `append` is, so threads need no lock
        except IndexError:
            cache = KVCache(self._config, self._device)
        cache.length = 0
        try:
            yield cache
        finally:
            self._idle.append(cache)
