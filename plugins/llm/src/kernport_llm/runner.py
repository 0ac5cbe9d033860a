"""Passes of a network over tokens: what goes in the arrays, and what need not be done again."""

import math
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernport import Array
from kernport.routing import current_route
from kernport_graph import jit
from kernport_llm.config import Config
from kernport_llm.families.step import Network, Step
from kernport_llm.kv_cache import KVCache

CHUNK = 512  # the most tokens in one pass, which bounds the memory for activations

Ids = NDArray[np.int32]
Logits = NDArray[np.float32]


class Runner:
    def __init__(self, config: Config, network: Network) -> None:
        self._config, self._direct, self._recorded = config, network, jit(network.__call__)
        self._reach = min((rope.reach for rope in config.ropes), default=math.inf)
        self._recent: deque[object] = deque(maxlen=64)

    def feed(self, cache: KVCache, ids: Ids, starts: Any, outputs: int, total: int = 0) -> Logits:
        """One pass over ids (sequences, tokens), each sequence from its own start.

        Gives (sequences, outputs, vocabulary): the logits after the last `outputs` tokens.
        `total` is the length of the prompt that the ids are a part of, if they are.
        """
        positions = np.add.outer(starts, np.arange(ids.shape[1]), dtype=np.int32)
        lengths = positions[:, -1] + 1
        cache.reserve(int(lengths.max()), used=int(positions[:, 0].max()))
        long = np.maximum(lengths, total) > self._reach
        if self._reach < math.inf:
            for sequence in np.flatnonzero(long != cache.long).tolist():
                self._read_again(cache, sequence, positions[sequence, 0], long[sequence])
            np.put_along_axis(cache.history, positions, ids, 1)
        return self._pass(cache.array, ids, positions, long, outputs)

    def append(self, cache: KVCache, ids: Ids, outputs: int, total: int = 0) -> Logits:
        """Add ids to a cache of one sequence."""
        logits = self.feed(cache, ids[None], [len(cache.ids)], outputs, total)
        cache.ids += ids.tolist()
        return logits[0] if outputs else logits

    def read_prompt(self, cache: KVCache, prompt: Ids) -> Logits:
        """The logits after a prompt. What the cache holds of its start is not read again."""
        route, ids = current_route(), prompt.tolist()
        if cache.route is not route:  # Other backends round differently.
            cache.ids, cache.route, cache.prompt = [], route, None
        # Another way to the same logits would round differently too, and a seed then not repeat.
        if cache.prompt and cache.prompt[0] == ids:
            del cache.ids[len(ids) :]
            return cache.prompt[1]
        pairs = enumerate(zip(cache.ids, ids[:-1], strict=False))
        shared = next(
            (at for at, (old, new) in pairs if old != new), min(len(cache.ids), len(ids) - 1)
        )
        cache.ids, cache.prompt = ids[:shared], None
        *earlier, last = chunks(prompt[shared:])
        for chunk in earlier:
            self.append(cache, chunk, outputs=0, total=len(ids))
        cache.prompt = ids, self.append(cache, last, outputs=1)[0]
        return cache.prompt[1]

    def _read_again(self, cache: KVCache, sequence: int, length: int, long: bool) -> None:
        """longrope changes the angles of a sequence that outgrows its reach, and so every key."""
        cache.long[sequence] = -1
        rows = cache.array[:, :, sequence : sequence + 1]
        for positions in chunks(np.arange(length, dtype=np.int32)):
            ids = cache.history[sequence, positions]
            self._pass(rows, ids[None], positions[None], np.array([long]), outputs=0)
        cache.long[sequence] = long

    def _pass(
        self, rows: Array, ids: Ids, positions: Ids, long: NDArray[np.bool_], outputs: int
    ) -> Logits:
        step = Step.of(self._config, ids, positions, long, capacity=rows.shape[-2])
        # Tracing takes longer than a short prompt does, and most lengths of prompt come only once.
        kind = ids.shape, rows.shape, outputs
        direct = ids.shape[1] > 1 and kind not in self._recent and isinstance(rows, np.ndarray)
        if direct:
            self._recent.append(kind)
        return np.asarray((self._direct if direct else self._recorded)(step, rows, outputs))


def chunks(rows: NDArray[Any]) -> list[NDArray[Any]]:
    return [rows[start : start + CHUNK] for start in range(0, len(rows), CHUNK)]
