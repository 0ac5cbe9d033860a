"""Where the time goes, and how near each operation comes to the hardware's limits."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

import numpy as np

from kernport.backend import Backend
from kernport.calls import Call
from kernport.devices import common_device
from kernport.formats import find_format
from kernport.plugins import backends
from kernport.routing import current_route, routed
from kernport.weights import Weights


class Work(NamedTuple):
    """The least that a call must do: bytes to move, and multiply-adds of one kind."""

    nbytes: float
    products: float = 0
    kind: str = "float32"

    def limit(self, roofs: dict[str, float]) -> tuple[float, str] | None:
        """The seconds that it takes at the roof that binds, and that roof's name."""
        amounts = ("memory", self.nbytes), (self.kind, 2 * self.products)
        return max(((n / roofs[name], name) for name, n in amounts if name in roofs), default=None)


def work_of(call: Call) -> Work:
    name, results = call.operation, math.prod(call.shape)
    sizes = [
        x.data.size if isinstance(x, Weights) else x.size * x.dtype.itemsize for x in call.operands
    ]
    written = results * call.dtype.itemsize
    if name in ("gather_rows", "scatter_rows"):
        return Work(2 * (written if name == "gather_rows" else sizes[0]))
    if name == "attention":
        q, k, _, causal, _, _, lengths, *_ = call.arguments
        keys = k.shape[2] if lengths is None else np.asarray(lengths).mean()
        seen = keys - causal * (q.shape[2] - 1) / 2
        return Work(
            sizes[0] + written + sum(sizes[1:3]) * keys / k.shape[2], (q.size + results) * seen
        )
    if name in ("conv2d", "conv2d_nhwc"):
        return Work(sum(sizes) + written, results * math.prod(call.arguments[1].shape[1:]))
    if name in ("linear", "shared_linear", "expert_linear", "gemm", "gemv"):
        weights = [x for x in call.operands if isinstance(x, Weights)]
        formats = [find_format(w.format) for w in weights]
        integers = call.dtype.kind == "i" or any(f.block > 1 or f.name == "i8" for f in formats)
        return Work(
            sum(sizes) + written,
            results * call.operands[0].shape[-1],
            "int8" if integers else "float32",
        )
    return Work(sum(sizes) + written)


def roofs_of(backend: Backend) -> dict[str, float]:
    """As the backend measures them, or else as another does on the same device."""
    others = (each for each in backends() if each.available and each.device is backend.device)
    return next(filter(None, (each.roofs() for each in (backend, *others))), {})


@dataclass
class _Entry:
    calls: int = 0
    seconds: float = 0
    nbytes: float = 0
    products: float = 0


class Profile:
    """Printing it gives a table. That first measures the roofs, which takes about a second."""

    def __init__(self, by_label: bool = False) -> None:
        self._by_label = by_label
        self._entries: defaultdict[tuple[str, Backend, str, bool], _Entry] = defaultdict(_Entry)

    def time(self, backend: Backend, call: Call, step: Callable[[], None]) -> None:
        start = perf_counter()
        step()
        backend.device.synchronize()
        seconds, work = perf_counter() - start, work_of(call)
        formats = sorted({x.format for x in call.operands if isinstance(x, Weights)})
        away = common_device([*call.arguments, call.out]) is not backend.device
        label = " ".join([call.operation, *formats, *["(data moved)"] * away])
        if self._by_label and call.label:
            label = f"{call.label}: {label}"
        # Calls with much arithmetic to each byte meet another roof, so they are kept apart.
        entry = self._entries[label, backend, work.kind, work.products > 8 * work.nbytes]
        entry.calls, entry.seconds = entry.calls + 1, entry.seconds + seconds
        entry.nbytes, entry.products = entry.nbytes + work.nbytes, entry.products + work.products

    def rows(self) -> list[dict[str, object]]:
        """The slowest first."""
        total = sum(entry.seconds for entry in self._entries.values())
        one_on_each = {backend.device: backend for _, backend, _, _ in self._entries}
        roofs = {device: roofs_of(backend) for device, backend in one_on_each.items()}
        rows: list[dict[str, object]] = []
        for (label, backend, kind, _), entry in sorted(
            self._entries.items(), key=lambda pair: -pair[1].seconds
        ):
            limit = Work(entry.nbytes, entry.products, kind).limit(roofs[backend.device])
            rows.append(
                {
                    "operation": label,
                    "backend": backend.name,
                    "calls": entry.calls,
                    "ms": entry.seconds * 1e3,
                    "share": entry.seconds / total,
                    "of roof": limit and limit[0] / entry.seconds,
                    "roof": limit and limit[1],
                }
            )
        return rows

    def __str__(self) -> str:
        from tabulate import tabulate

        return tabulate(self.rows(), "keys", floatfmt=("", "", "", ".2f", ".1%", ".0%"))


@contextmanager
def profile(by_label: bool = False) -> Iterator[Profile]:
    """Within this thread or task, time each operation by itself, also inside graphs.

    Planning, packing and compiling are not counted. `by_label` keeps apart the calls that a graph
    has labelled differently.
    """
    with routed(current_route().timed_by((result := Profile(by_label)).time)):
        yield result
