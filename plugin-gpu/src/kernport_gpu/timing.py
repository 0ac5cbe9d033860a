"""Times work on the GPU, with the launches in a graph so that Python takes no part."""

from collections.abc import Callable, Sequence
from functools import partial
from timeit import repeat

import numpy as np

import kernport as kp

_COPIED = 1 << 28  # Several times any GPU's cache.


def seconds_each(backend: kp.Backend, calls: Sequence[Callable[[], object]]) -> float:
    """The mean time of some calls of recordable methods, in the best of several rounds."""
    recording = backend.recording()
    for call in calls:
        recording.capture(call)

    def one_round() -> None:
        recording.replay()
        backend.device.synchronize()

    return min(repeat(one_round, number=1, repeat=7)) / len(calls)


def copy_bandwidth(backend: kp.Backend, nbytes: int = _COPIED) -> float:
    """Bytes read and written in a second."""
    source, destination = (backend.device.empty((nbytes // 4,), np.float32) for _ in range(2))
    return 2 * nbytes / seconds_each(backend, [partial(backend.copy, source, destination)] * 20)
