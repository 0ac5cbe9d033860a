"""A few small results, checked against the fallback before a GPU is trusted with any work."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import kernport as kp
from kernport.backend import FALLBACK
from kernport.devices import move
from kernport.weights import encode
from kernport_gpu.errors import OutOfMemory

_TOLERANCE = 1e-5


def find_fault(backend: kp.Backend) -> str | None:
    """What went wrong, with whatever the compiler or the driver raised counted as a fault."""
    try:
        for operation, arguments, shape in _calls():
            wanted = getattr(FALLBACK, operation)(*arguments, out=np.empty(shape, np.float32))
            for found in _results(backend, operation, arguments, shape):
                if not np.square(found - wanted).sum() <= _TOLERANCE * np.square(wanted).sum():
                    return (
                        f"a trial of {operation} gave wrong results; update the driver and Triton"
                    )
    except OutOfMemory:
        raise
    except Exception as error:
        return f"a trial failed with {type(error).__name__}: {error}"
    return None


def _calls() -> Iterator[tuple[str, tuple[Any, ...], tuple[int, ...]]]:
    """Between them they use reductions, unpacking and the matrix unit."""
    values = np.random.default_rng(0).standard_normal((24, 64), np.float32)
    weights = kp.Weights("q4_0", values.shape, encode(values, "q4_0"))
    yield "softmax", (values, 1), values.shape
    for rows in 1, 16:
        yield "linear", (values[:rows], weights), (rows, len(values))


def _results(
    backend: kp.Backend, operation: str, arguments: tuple[Any, ...], shape: tuple[int, ...]
) -> Iterator[kp.Array]:
    """By single launches, and then as a graph."""
    placed = [move(x, backend.device) if isinstance(x, np.ndarray) else x for x in arguments]
    out, recording = backend.device.empty(shape, np.float32), backend.recording()
    recording.capture(partial(getattr(backend, operation), *placed, out=out))
    for _ in range(2):
        out.upload(np.float32("nan"))
        recording.replay()
        yield np.asarray(out)
