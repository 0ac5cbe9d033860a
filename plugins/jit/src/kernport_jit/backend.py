"""The backend that runs the shared kernels for any instruction set."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import kernport as kp
from kernport import NEW, Array, recordable
from kernport_jit import coverage
from kernport_jit.isa import Isa
from kernport_jit.kernels import (
    attention,
    convolution,
    elementwise,
    linear,
    movement,
    normalization,
    pixels,
    quantize,
    reductions,
    roofs,
    rope,
    top_k,
)
from kernport_jit.kernels.finish import Finish
from kernport_jit.library import Library
from kernport_jit.runtime.batch import Batch, capturing

if TYPE_CHECKING:
    from kernport.export import Exporter

_LLVMLITE = "0.50"


class CpuBackend(kp.Backend):
    """A processor's plugin subclasses this, and says in `detect` which instruction set to use."""

    #: What it can export for, from the least capable on, and for which platform.
    tiers: Mapping[str, Isa] = MappingProxyType({})
    triple: str | None = None

    writes_transposed = frozenset({"attention"})

    def __init__(self, isa: Isa | None = None) -> None:
        """Given an instruction set, trust that this machine has it."""
        self._forced = isa

    def detect(self) -> Isa:
        """The best instruction set for this machine. If there is none, raise `Unsupported`."""
        raise NotImplementedError

    @cached_property
    def _detected(self) -> Library | str:
        try:
            return self.open_library(self._forced or self.detect())
        except kp.Unsupported as reason:
            return str(reason)

    @cached_property
    def library(self) -> Library:
        if isinstance(self._detected, str):
            raise kp.Unsupported(self._detected)
        return self._detected

    def open_library(self, isa: Isa) -> Library:
        return Library(isa)

    @property
    def reason(self) -> str | None:
        return self._detected if isinstance(self._detected, str) else None

    @property
    def details(self) -> str:
        return self.library.isa.name

    def recording(self) -> Batch:
        return Batch(self.library)

    @property
    def targets(self) -> list[str]:
        """The backend's own name stands for its first tier, which runs on the most machines."""
        return [self.name, *self.tiers] if self.tiers else []

    def exporter(self, target: str | None) -> "Exporter":
        require_llvm()
        from kernport_jit.export import CpuExporter

        if target is None:
            return CpuExporter(self, self.library.isa)
        isa = next(iter(self.tiers.values())) if target == self.name else self.tiers[target]
        return CpuExporter(self, replace(isa, triple=isa.triple or self.triple))

    def compiling_for(self, isa: Isa) -> "CpuBackend":
        """A new backend with these methods, which can have any kernel for an instruction set."""
        return type(self)(isa)

    def processor_check(self, isa: Any) -> str:
        """What `Exporter.check` says, for one of its own instruction sets."""
        return "static int processor_fits(void) { return 1; }"

    def roofs(self) -> dict[str, float]:
        return roofs.measure(self.library)

    def declines(self, call: kp.Call) -> str | None:
        return coverage.lack(call)

    def submit(self, out: Array, launch: Callable[..., None], *arguments: Any) -> Array:
        """Let `launch` add to the recording, or run its launches now."""
        batch = capturing.get()
        if batch is not None and batch.library is self.library:
            launch(batch, *arguments)
        else:
            launch(batch := self.recording(), *arguments)
            batch.replay()
        return out

    @recordable
    def copy(self, x: Array, out: Array = NEW) -> Array:
        return self.submit(out, elementwise.copy, x, out)

    @recordable
    def elementwise(self, expression: kp.Expression, *operands: Array, out: Array = NEW) -> Array:
        return self.submit(out, elementwise.elementwise, expression, *operands, out)

    @recordable
    def reduce(self, kind: str, x: Array, axis: int, out: Array = NEW) -> Array:
        return self.submit(out, reductions.reduce, kind, x, axis, None, out)

    @recordable
    def argmax(self, x: Array, axis: int, out: Array = NEW) -> Array:
        return self.submit(out, reductions.argmax, False, x, axis, out)

    @recordable
    def top_k(self, x: Array, k: int, axis: int, out: Array = NEW) -> Array:
        return self.submit(out, top_k.top_k, x, axis, out)

    @recordable
    def softmax(self, x: Array, axis: int = -1, out: Array = NEW) -> Array:
        return self.submit(out, normalization.softmax, False, x, axis, out)

    @recordable
    def log_softmax(self, x: Array, axis: int = -1, out: Array = NEW) -> Array:
        return self.submit(out, normalization.softmax, True, x, axis, out)

    @recordable
    def rms_norm(
        self,
        x: Array,
        weight: Array | None = None,
        eps: float = 1e-5,
        axis: int = -1,
        out: Array = NEW,
    ) -> Array:
        return self.submit(out, normalization.normalize, "rms", x, weight, None, eps, axis, out)

    @recordable
    def layer_norm(
        self,
        x: Array,
        weight: Array | None = None,
        bias: Array | None = None,
        eps: float = 1e-5,
        axis: int = -1,
        out: Array = NEW,
    ) -> Array:
        return self.submit(out, normalization.normalize, "layer", x, weight, bias, eps, axis, out)

    @recordable
    def l2_norm(self, x: Array, eps: float = 1e-12, axis: int = -1, out: Array = NEW) -> Array:
        return self.submit(out, normalization.normalize, "l2", x, None, None, eps, axis, out)

    @recordable
    def rope(
        self, x: Array, cos: Array, sin: Array, interleaved: bool = False, out: Array = NEW
    ) -> Array:
        return self.submit(out, rope.rope, x, cos, sin, interleaved, out)

    @recordable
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
        return self.submit(
            out, attention.attention, q, k, v, causal, mask, scale, lengths, window, soft_cap, out
        )

    @recordable
    def gather_rows(self, table: Array | kp.Weights, indices: Array, out: Array = NEW) -> Array:
        return self.submit(out, movement.gather_rows, table, indices, out)

    @recordable
    def scatter_rows(self, rows: Array, indices: Array, out: Array = NEW) -> Array:
        return self.submit(out, movement.scatter_rows, rows, indices, out)

    @recordable
    def gather_along(self, x: Array, indices: Array, axis: int = -1, out: Array = NEW) -> Array:
        return self.submit(out, movement.gather_along, x, indices, axis, out)

    @recordable
    def concat(self, axis: int, *arrays: Array, out: Array = NEW) -> Array:
        return self.submit(out, movement.concat, axis, *arrays, out)

    @recordable
    def quantize_rows(self, x: Array, format: str, out: Array = NEW) -> Array:
        return self.submit(out, quantize.quantize_rows, x, format, out)

    @recordable
    def conv2d(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        window: kp.Window,
        groups: int,
        activation: kp.Expression | None,
        out: Array = NEW,
    ) -> Array:
        return self.submit(
            out,
            convolution.conv2d,
            x,
            weight,
            window,
            groups,
            Finish(out).add(None if bias is None else bias[:, None, None]).activate(activation),
        )

    @recordable
    def pool2d(self, kind: str, x: Array, window: kp.Window, out: Array = NEW) -> Array:
        return self.submit(out, convolution.pool2d, kind, x, window, out)

    @recordable
    def conv2d_nhwc(
        self,
        x: Array,
        filters: kp.Weights,
        bias: Array | None,
        residual: Array | None,
        window: kp.Window,
        groups: int,
        activation: kp.Expression | None,
        out: Array = NEW,
    ) -> Array:
        finish = Finish(out).add(bias).add(residual).activate(activation)
        return self.submit(out, pixels.conv2d, x, filters, window, groups, finish)

    @recordable
    def pool2d_nhwc(self, kind: str, x: Array, window: kp.Window, out: Array = NEW) -> Array:
        return self.submit(out, pixels.pool2d, kind, x, window, out)

    @recordable
    def dot(self, x: Array, y: Array, out: Array = NEW) -> Array:
        return self.submit(out, reductions.reduce, "sum", x, 0, y, out[None])

    @recordable
    def axpy(self, alpha: float, x: Array, y: Array, out: Array = NEW) -> Array:
        return self.submit(out, _apply, x, Finish(out).scale(alpha).add(y))

    @recordable
    def scal(self, alpha: float, x: Array, out: Array = NEW) -> Array:
        return self.submit(out, _apply, x, Finish(out).scale(alpha))

    @recordable
    def nrm2(self, x: Array, out: Array = NEW) -> Array:
        return self.submit(out, reductions.reduce, "nrm2", x, 0, None, out[None])

    @recordable
    def asum(self, x: Array, out: Array = NEW) -> Array:
        return self.submit(out, reductions.reduce, "asum", x, 0, None, out[None])

    @recordable
    def iamax(self, x: Array, out: Array = NEW) -> Array:
        return self.submit(out, reductions.argmax, True, x, 0, out[None])

    @recordable
    def gemv(
        self, a: Array, x: Array, y: Array | None, alpha: float, beta: float, out: Array = NEW
    ) -> Array:
        return self.submit(out, linear.linear, x, a, Finish(out).scale(alpha).add(y, beta))

    @recordable
    def ger(self, x: Array, y: Array, a: Array | None, alpha: float, out: Array = NEW) -> Array:
        return self.submit(out, _apply, x[:, None], Finish(out).scale(y).scale(alpha).add(a))

    @recordable
    def gemm(
        self, a: Array, b: Array, c: Array | None, alpha: float, beta: float, out: Array = NEW
    ) -> Array:
        return self.submit(out, linear.multiply, a, b.mT, Finish(out).scale(alpha).add(c, beta))

    @recordable
    def linear(
        self,
        x: Array,
        w: Array | kp.Weights,
        bias: Array | None = None,
        activation: kp.Expression | None = None,
        residual: Array | None = None,
        out: Array = NEW,
    ) -> Array:
        return self.submit(
            out, linear.linear, x, w, Finish(out).add(bias).activate(activation).add(residual)
        )

    @recordable
    def shared_linear(self, x: Array, *weights: kp.Weights, out: Array = NEW) -> Array:
        return self.submit(out, linear.shared_linear, x, weights, out)

    @recordable
    def expert_linear(
        self, x: Array, choices: Array, *experts: kp.Weights, out: Array = NEW
    ) -> Array:
        return self.submit(out, linear.expert_linear, x, choices, experts, out)


def _apply(batch: Batch, x: Array, finish: Finish) -> None:
    finish.apply(batch, x)


def require_llvm() -> None:
    if find_spec("llvmlite") is None:
        raise kp.Unsupported(
            "llvmlite is not installed; it is the `llvm` extra of kernport-jit, "
            "which leaves it out where it has no wheel, as on an Intel Mac"
        )
    from llvmlite import __version__ as version

    if not version.startswith(f"{_LLVMLITE}."):  # Each has another LLVM, with other intrinsics.
        raise kp.Unsupported(f"it needs llvmlite {_LLVMLITE}, not {version}")


class Portable(CpuBackend):
    """The kernels as LLVM compiles them for this processor, with no help from a plugin."""

    name, priority = "portable", 10

    def detect(self) -> Isa:
        require_llvm()
        from kernport_jit.compiler import host_cpu, host_features

        features = ("-+"[present] + name for name, present in sorted(host_features().items()))
        return Isa("generic", cpu=host_cpu(), features=tuple(features))
