"""Passes of a network over tokens: what goes in the arrays, and what need not be done again."""

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernport.routing import current_route
from kernport_graph import jit
from kernport_llm.checkpoint import Config
from kernport_llm.families import Network
from kernport_llm.families.step import Step
from kernport_llm.kv_cache import KVCache

CHUNK = 512  # the most tokens in one pass, which bounds the memory for activations

Ids = NDArray[np.int32]
Logits = NDArray[np.float32]


class Runner:
    def __init__(self, config: Config, network: Network) -> None:
        self._rope, self._direct, self._recorded = config.rope, network, jit(network.__call__)
        self._recent: deque[object] = deque(maxlen=64)

    def feed(self, cache: KVCache, ids: Ids, starts: Any, outputs: int) -> Logits:
        """One pass over ids (sequences, tokens), each sequence from its own start.

        Gives (sequences, outputs, vocabulary): the logits after the last `outputs` tokens.
        """
        positions = np.add.outer(starts, np.arange(ids.shape[1]), dtype=np.int32)[:, None]
        lengths = positions[:, 0, -1] + 1
        cache.reserve(int(lengths.max()))
        step = Step(ids, positions, lengths, *self._rope.rotations(positions))
        # Tracing takes longer than a short prompt does, and most lengths of prompt come only once.
        kind = ids.shape, cache.array.shape, outputs
        direct = (
            ids.shape[1] > 1 and kind not in self._recent and isinstance(cache.array, np.ndarray)
        )
        if direct:
            self._recent.append(kind)
        return np.asarray((self._direct if direct else self._recorded)(step, cache.array, outputs))

    def append(self, cache: KVCache, ids: Ids, outputs: int) -> Logits:
        """Add ids to a cache of one sequence."""
        logits = self.feed(cache, ids[None], [len(cache.ids)], outputs)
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
            self.append(cache, chunk, outputs=0)
        cache.prompt = ids, self.append(cache, last, outputs=1)[0]
        return cache.prompt[1]


def chunks(rows: NDArray[Any]) -> list[NDArray[Any]]:
    return [rows[start : start + CHUNK] for start in range(0, len(rows), CHUNK)]
