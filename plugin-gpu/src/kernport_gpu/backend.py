"""The operations that run on a GPU. Importing this imports neither Triton nor a driver."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import kernport as kp
from kernport import NEW, Array, Expression, Weights
from kernport_gpu import coverage
from kernport_gpu.device import GpuDevice
from kernport_gpu.vendor import Vendor
from kernport_gpu.vendors import VENDORS


class Gpu(kp.Backend):
    name, priority = "gpu", 90
    device: GpuDevice

    def __init__(self, vendors: Sequence[Vendor] = VENDORS) -> None:
        self.device = GpuDevice(vendors, self._trial)

    @property
    def reason(self) -> str | None:
        return self.device.reason

    @property
    def details(self) -> str:
        driver = self.device.driver
        return f"{driver.name}, {driver.vendor.name} {driver.target.architecture}"

    @property
    def features(self) -> frozenset[str]:
        return frozenset({"fp16", "bf16"})

    def roofs(self) -> dict[str, float]:
        from kernport_gpu.timing import copy_bandwidth

        return {"memory": copy_bandwidth(self)}

    def declines(self, call: kp.Call) -> str | None:
        return coverage.lack(call) or self.device.tried()

    def recording(self) -> kp.Recording:
        from kernport_gpu.launching import Recording

        return Recording(self.device)

    def _trial(self) -> str | None:
        from kernport_gpu.trial import find_fault

        return find_fault(self)

    def _run(self, operation: str, *arguments: Any, out: Array) -> Array:
        """Launch the kernels, by the function of that name in `kernels`."""
        kernels = import_module("kernport_gpu.kernels")
        getattr(kernels, operation)(kernels.current_queue(self.device), *arguments, out=out)
        return out

    @kp.recordable
    def copy(self, x: Array, out: Array = NEW) -> Array:
        return self._run("copy", x, out=out)

    @kp.recordable
    def concat(self, axis: int, *arrays: Array, out: Array = NEW) -> Array:
        return self._run("concat", axis, arrays, out=out)

    @kp.recordable
    def elementwise(self, expression: Expression, *operands: Array, out: Array = NEW) -> Array:
        return self._run("elementwise", expression, operands, out=out)

    @kp.recordable
    def reduce(self, kind: str, x: Array, axis: int, out: Array = NEW) -> Array:
        return self._run("reduce", kind, x, axis, out=out)

    @kp.recordable
    def argmax(self, x: Array, axis: int, out: Array = NEW) -> Array:
        return self._run("reduce", "argmax", x, axis, out=out)

    @kp.recordable
    def top_k(self, x: Array, k: int, axis: int, out: Array = NEW) -> Array:
        return self._run("top_k", x, axis, out=out)

    @kp.recordable
    def softmax(self, x: Array, axis: int = -1, out: Array = NEW) -> Array:
        return self._run("softmax", x, False, axis, out=out)

    @kp.recordable
    def log_softmax(self, x: Array, axis: int = -1, out: Array = NEW) -> Array:
        return self._run("softmax", x, True, axis, out=out)

    @kp.recordable
    def rms_norm(
        self,
        x: Array,
        weight: Array | None = None,
        eps: float = 1e-5,
        axis: int = -1,
        out: Array = NEW,
    ) -> Array:
        return self._run("normalize", "rms", x, weight, None, eps, axis, out=out)

    @kp.recordable
    def layer_norm(
        self,
        x: Array,
        weight: Array | None = None,
        bias: Array | None = None,
        eps: float = 1e-5,
        axis: int = -1,
        out: Array = NEW,
    ) -> Array:
        return self._run("normalize", "layer", x, weight, bias, eps, axis, out=out)

    @kp.recordable
    def l2_norm(self, x: Array, eps: float = 1e-12, axis: int = -1, out: Array = NEW) -> Array:
        return self._run("normalize", "l2", x, None, None, eps, axis, out=out)

    @kp.recordable
    def rope(
        self, x: Array, cos: Array, sin: Array, interleaved: bool = False, out: Array = NEW
    ) -> Array:
        return self._run("rope", x, cos, sin, interleaved, out=out)

    @kp.recordable
    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        causal: bool = False,
        mask: Array | None = None,
        scale: float | None = None,
        lengths: Array | None = None,
        window: int | None = None,
        soft_cap: float | None = None,
        out: Array = NEW,
    ) -> Array:
        options = causal, mask, scale, lengths, window, soft_cap
        return self._run("attention", q, k, v, *options, out=out)

    @kp.recordable
    def gather_rows(self, table: Array | Weights, indices: Array, out: Array = NEW) -> Array:
        return self._run("gather_rows", table, indices, out=out)

    @kp.recordable
    def scatter_rows(self, rows: Array, indices: Array, out: Array = NEW) -> Array:
        return self._run("scatter_rows", rows, indices, out=out)

    @kp.recordable
    def gather_along(self, x: Array, indices: Array, axis: int = -1, out: Array = NEW) -> Array:
        return self._run("gather_along", x, indices, axis, out=out)

    @kp.recordable
    def gemv(
        self, a: Array, x: Array, y: Array | None, alpha: float, beta: float, out: Array = NEW
    ) -> Array:
        self._run("gemm", x[None], a.T, y, alpha, beta, out=out[None])
        return out

    @kp.recordable
    def gemm(
        self, a: Array, b: Array, c: Array | None, alpha: float, beta: float, out: Array = NEW
    ) -> Array:
        return self._run("gemm", a, b, c, alpha, beta, out=out)

    @kp.recordable
    def linear(
        self,
        x: Array,
        w: Array | Weights,
        bias: Array | None = None,
        activation: Expression | None = None,
        residual: Array | None = None,
        out: Array = NEW,
    ) -> Array:
        return self._run("linear", x, w, bias, activation, residual, out=out)

    @kp.recordable
    def shared_linear(self, x: Array, *weights: Weights, out: Array = NEW) -> Array:
        return self._run("shared_linear", x, weights, out=out)

    @kp.recordable
    def expert_linear(self, x: Array, choices: Array, *experts: Weights, out: Array = NEW) -> Array:
        return self._run("expert_linear", x, choices, experts, out=out)
