"""Times a backend against the fallback, and against the roofs that it measures of the hardware."""

from collections.abc import Iterator
from timeit import Timer
from typing import Any

import numpy as np

import kernport as kp
from kernport.backend import FALLBACK
from kernport.conformance import Case
from kernport.conformance.inputs import Input, floats, weights
from kernport.devices import move
from kernport.inspection import describe
from kernport.profiling import work_of
from kernport.routing import current_route

_WIDE, _KEYS = floats(12000, 4096), floats(1, 8, 1024, 64)

CALLS = [
    Case("rms_norm", floats(1, 576), floats(576)),
    *(Case("gemm", floats(size, size), floats(size, size)) for size in (64, 1024)),
    Case("rms_norm", _WIDE, floats(4096)),
    Case("softmax", _WIDE),
    Case("swiglu", _WIDE, _WIDE),
    Case("sum", _WIDE),
    Case("gemv", _WIDE, floats(4096)),
    Case("linear", floats(1, 12000), weights(12000, 12000, "q8_0")),
    *(
        Case("linear", floats(256, 2048), weights(2048, 2048, each))
        for each in ("f16", "q8_0", "q4_0")
    ),
    Case("attention", floats(1, 32, 1024, 64), _KEYS, _KEYS, causal=True),
    Case("conv2d", floats(1, 64, 112, 112), floats(128, 64, 3, 3), stride=2, padding=1),
]


def measure(backend: kp.Backend, roofs: dict[str, float]) -> Iterator[dict[str, Any]]:
    """Seconds are the best of several rounds. Data that fits a cache can pass the memory roof."""
    rng = np.random.default_rng(0)
    for case in CALLS:
        drawn = {key: _draw(value, rng) for key, value in case.arguments.items()}
        seconds, call, taken_by = _time(backend, case.function, drawn)
        limit = work_of(call).limit(roofs)
        yield {
            "call": case.name,
            "backend": taken_by,
            "seconds": seconds,
            "fallback_seconds": _time(FALLBACK, case.function, drawn)[0],
            "roof": limit and limit[1],
            "share_of_roof": limit and limit[0] / seconds,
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

    def call() -> None:
        getattr(kp, name)(*arguments, **options)
        backend.device.synchronize()

    with kp.using(backend):
        timer = Timer(call)
        count = max(1, int(0.02 / min(timer.repeat(3, 1))))
        described = describe(getattr(kp, name), *arguments, **options)
        return (
            min(timer.repeat(5, count)) / count,
            described,
            current_route().choose(described).name,
        )
