"""The backend that runs the shared kernels for any instruction set."""

from collections.abc import Callable
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import kernport as kp
from kernport import NEW, Array, recordable
from kernport_jit.isa import Isa
from kernport_jit.kernels import attention, elementwise, linear, movement, normalization, rope
from kernport_jit.kernels.formats import FORMATS
from kernport_jit.library import Library
from kernport_jit.runtime.batch import Batch, capturing

_FLOATS = {"float32", "float16", "bfloat16"}
_INDICES = {"int32", "int64"}


class CpuBackend(kp.Backend):
    """A processor's plugin subclasses this, and says in `detect` which instruction set to use."""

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

    def declines(self, call: kp.Call) -> str | None:
        for operand in call.operands:
            if 0 in operand.shape:
                return "an operand is empty"
            if isinstance(operand, kp.Weights) and operand.format not in FORMATS:
                return f"there is no kernel for {operand.format}"
        return _declines_types(call) or _declines_sizes(call)

    def submit(self, launch: Callable[..., None], *arguments: Any) -> Array:
        """Let `launch` add to the recording, or run its launches now. `out` comes last."""
        batch = capturing.get()
        if batch is not None and batch.library is self.library:
            launch(batch, *arguments)
        else:
            launch(batch := self.recording(), *arguments)
            batch.replay()
        return arguments[-1]

    @recordable
    def copy(self, x: Array, out: Array = NEW) -> Array:
        return self.submit(elementwise.copy, x, out)

    @recordable
    def elementwise(self, expression: kp.Expression, *operands: Array, out: Array = NEW) -> Array:
        return self.submit(elementwise.elementwise, expression, *operands, out)

    @recordable
    def softmax(self, x: Array, axis: int = -1, out: Array = NEW) -> Array:
        return self.submit(normalization.softmax, x, axis, out)

    @recordable
    def rms_norm(
        self, x: Array, weight: Array | None = None, eps: float = 1e-5, out: Array = NEW
    ) -> Array:
        return self.submit(normalization.rms_norm, x, weight, eps, out)

    @recordable
    def rope(
        self, x: Array, cos: Array, sin: Array, interleaved: bool = False, out: Array = NEW
    ) -> Array:
        return self.submit(rope.rope, x, cos, sin, interleaved, out)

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
        out: Array = NEW,
    ) -> Array:
        return self.submit(attention.attention, q, k, v, causal, mask, scale, lengths, out)

    @recordable
    def gather_rows(self, table: Array | kp.Weights, indices: Array, out: Array = NEW) -> Array:
        return self.submit(movement.gather_rows, table, indices, out)

    @recordable
    def scatter_rows(self, rows: Array, indices: Array, out: Array = NEW) -> Array:
        return self.submit(movement.scatter_rows, rows, indices, out)

    @recordable
    def linear(self, x: Array, w: Array | kp.Weights, out: Array = NEW) -> Array:
        return self.submit(linear.linear, x, w, out)


def _declines_types(call: kp.Call) -> str | None:
    values = [x.dtype for x in call.operands if not isinstance(x, kp.Weights)] + [call.dtype]
    indices = None
    if call.operation in ("gather_rows", "scatter_rows"):
        indices = values.pop(-2)
    elif call.operation == "attention":
        *_, mask, _, lengths = call.arguments
        indices = None if lengths is None else values.pop(-2)
        if mask is not None and mask.dtype == bool:
            values.pop(-2)
    if indices is not None and indices.name not in _INDICES:
        return f"there is no kernel for {indices} indices"
    only_moves = call.operation in ("copy", "gather_rows", "scatter_rows")
    if only_moves and len(set(values)) == 1 and call.dtype.itemsize <= 8:
        return None
    others = [dtype for dtype in values if dtype.name not in _FLOATS]
    return f"there is no kernel for {others[0]}" if others else None


def _declines_sizes(call: kp.Call) -> str | None:
    if call.operation == "elementwise" and len(call.operands) > elementwise.MAX_OPERANDS:
        return f"there are more than {elementwise.MAX_OPERANDS} operands"
    if call.operation == "attention":
        widest = max(call.arguments[0].shape[3], call.shape[3])
        if widest > attention.MAX_WIDTH:
            return f"heads are wider than {attention.MAX_WIDTH}"
    return None


def require_llvm() -> None:
    if find_spec("llvmlite") is None:
        raise kp.Unsupported("llvmlite is not installed; it is the `llvm` extra of kernport-jit")


class Portable(CpuBackend):
    """The kernels as LLVM compiles them for this processor, with no help from a plugin."""

    name, priority = "portable", 10

    def detect(self) -> Isa:
        require_llvm()
        from kernport_jit.compiler import host_cpu, host_features

        features = ("-+"[present] + name for name, present in sorted(host_features().items()))
        return Isa("generic", cpu=host_cpu(), features=tuple(features))
