"""Times a backend against the fallback, and against the roofs that it measures of the hardware."""

from collections.abc import Callable, Iterator
from functools import partial
from timeit import Timer
from typing import Any, NamedTuple

import numpy as np

import kernport as kp
from kernport.backend import FALLBACK
from kernport.calls import ARRAY_TYPES
from kernport.conformance import Case
from kernport.conformance.inputs import Input, floats, weights
from kernport.devices import move


class Work(NamedTuple):
    """A call, and its multiply-adds under the name of their roof. Without, memory is the roof."""

    case: Case
    products: int = 0
    roof: str = "float32"


def _linear(rows: int, size: int, format: str) -> Work:
    case = Case("linear", floats(rows, size), weights(size, size, format))
    return Work(case, rows * size * size, "int8" if format.startswith("q") else "float32")


_WIDE, _QUERIES, _KEYS = floats(12000, 4096), floats(1, 32, 1024, 64), floats(1, 8, 1024, 64)

WORK = [
    Work(Case("rms_norm", floats(1, 576), floats(576))),
    Work(Case("rms_norm", _WIDE, floats(4096))),
    Work(Case("softmax", _WIDE)),
    Work(Case("swiglu", _WIDE, _WIDE)),
    Work(Case("sum", _WIDE)),
    Work(Case("gemv", _WIDE, floats(4096)), 12000 * 4096),
    *(Work(Case("gemm", floats(n, n), floats(n, n)), n**3) for n in (64, 1024)),
    _linear(1, 12000, "q8_0"),
    *(_linear(256, 2048, format) for format in ("f16", "q8_0", "q4_0")),
    Work(Case("attention", _QUERIES, _KEYS, _KEYS, causal=True), 32 * 1024 * 1024 * 64),
    Work(
        Case("conv2d", floats(1, 64, 112, 112), floats(128, 64, 3, 3), stride=2, padding=1),
        128 * 576 * 56**2,
    ),
]


def measure(backend: kp.Backend, roofs: dict[str, float]) -> Iterator[dict[str, Any]]:
    """Seconds are the best of several rounds. Data that fits a cache can pass the memory roof."""
    rng = np.random.default_rng(0)
    for case, products, roof in WORK:
        drawn = {key: _draw(value, rng) for key, value in case.arguments.items()}
        seconds, result, taken_by = _time(backend, case.function, drawn)
        arrays = [x.data if isinstance(x, kp.Weights) else x for x in (*drawn.values(), result)]
        moved = sum(x.size * x.dtype.itemsize for x in arrays if isinstance(x, ARRAY_TYPES))
        least = {
            name: amount / roofs[name]
            for name, amount in [("memory", moved), (roof, 2 * products)]
            if name in roofs
        }
        limit = max(least, key=least.__getitem__, default=None)
        yield {
            "call": case.name,
            "backend": taken_by,
            "seconds": seconds,
            "fallback_seconds": _time(FALLBACK, case.function, drawn)[0],
            "roof": limit,
            "share_of_roof": least[limit] / seconds if limit else None,
        }


def _draw(value: Any, rng: np.random.Generator) -> Any:
    if not isinstance(value, Input):
        return value
    return kp.quantize(value.draw(rng), value.format) if value.format else value.draw(rng)


def _time(backend: kp.Backend, name: str, drawn: dict[int | str, Any]) -> tuple[float, Any, str]:
    placed = {
        key: move(x, backend.device) if isinstance(x, np.ndarray) else x for key, x in drawn.items()
    }
    arguments = [x for key, x in placed.items() if isinstance(key, int)]
    options = {key: x for key, x in placed.items() if isinstance(key, str)}
    call: Callable[[], Any] = partial(getattr(kp, name), *arguments, **options)
    with kp.using(backend):
        result, timer = call(), Timer(lambda: (call(), backend.device.synchronize()))
        count = max(1, int(0.02 / min(timer.repeat(3, 1))))
        return min(timer.repeat(5, count)) / count, result, kp.which(name, *arguments, **options)
