"""Fused operations in terms of plainer ones, for a backend that overrides only those."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kernport.arguments import check_range
from kernport.backend import Backend
from kernport.calls import Call
from kernport.compute import NEW
from kernport.devices import Array, Device, common_device, move
from kernport.dtypes import DType, promote
from kernport.expressions import Expression
from kernport.views import Shape
from kernport.weights import Weights
from kernport.windows import Window

_TO_FIRST, _TO_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
_SUM = Expression.input(0) + Expression.input(1)


def parts(call: Call) -> Iterator[Call]:
    """The plain calls that do a fused one's arithmetic. Only their types mean anything."""
    match call.operation, call.arguments:
        case "shared_linear", (x, *weights):
            yield from (_product(x, w, call.dtype) for w in weights)
        case "expert_linear", (x, _, expert, *_):
            rows = _blank((math.prod(x.shape[:-1]), x.shape[-1]), x.dtype, x)
            yield _product(rows, expert, call.dtype)
        case "conv2d_nhwc", (x, filters, *rest):
            weight = _blank(_filter_shape(filters, rest[2]), _filter_dtype(filters, x), x)
            yield _convolution(x, weight, rest, call.shape, call.dtype)
        case "pool2d_nhwc", (kind, x, window):
            yield _pooling(kind, x, window, call.shape, call.dtype)


class Decomposed(Backend):
    """Runs a fused call by its parts, each on the backend that is chosen for it.

    It goes by the name of the `lead`, which takes the part that made this worth while.
    """

    def __init__(
        self, choose: Callable[[Call], Backend], lead: Backend, part: str, device: Device
    ) -> None:
        self.name, self.device, self.lead, self.part = lead.name, device, lead, part
        self._choose = choose

    def shared_linear(self, x: Array, *weights: Weights, out: Array = NEW) -> Array:
        products = [self._run(_product(x, w, out.dtype)) for w in weights]
        return self._fill(out, "concat", out.ndim - 1, *products)

    def expert_linear(self, x: Array, choices: Array, *experts: Weights, out: Array = NEW) -> Array:
        check_range("choices", chosen := np.asarray(choices).reshape(-1), range(len(experts)))
        rows = self._run(Call("copy", (x,), x.shape, x.dtype, None))
        rows, results = (each.reshape(len(chosen), each.shape[-1]) for each in (rows, out))
        for choice in np.unique(chosen):
            places = move(np.flatnonzero(chosen == choice), self.device)
            shape = len(places), x.shape[-1]
            own = self._run(Call("gather_rows", (rows, places), shape, x.dtype, None))
            product = self._run(_product(own, experts[choice], out.dtype))
            self._fill(results, "scatter_rows", product, places)
        return out

    def conv2d_nhwc(
        self,
        x: Array,
        filters: Weights,
        bias: Array | None,
        residual: Array | None,
        window: Window,
        groups: int,
        activation: Expression | None,
        out: Array = NEW,
    ) -> Array:
        def unpack() -> Array:
            rows = filters.decode(slice(None)).reshape(filters.shape[0], *window.size, -1)
            return move(np.ascontiguousarray(rows.transpose(_TO_FIRST), dtype), self.device)

        dtype = _filter_dtype(filters, x)
        weight = filters.prepared((Decomposed, window.size, dtype, self.device), unpack)
        options = [bias, residual, window, groups, activation]
        total = self._run(_convolution(x, weight, options, out.shape, out.dtype))
        if residual is None:
            return self._fill(out, "copy", total.transpose(_TO_LAST))
        tail = _SUM if activation is None else activation(_SUM)
        return self._fill(out, "elementwise", tail, total.transpose(_TO_LAST), residual)

    def pool2d_nhwc(self, kind: str, x: Array, window: Window, out: Array = NEW) -> Array:
        planes = self._run(_pooling(kind, x, window, out.shape, out.dtype))
        return self._fill(out, "copy", planes.transpose(_TO_LAST))

    def _fill(self, out: Array, operation: str, *arguments: Any) -> Array:
        return self._run(Call(operation, arguments, out.shape, out.dtype, out))

    def _run(self, call: Call) -> Array:
        from kernport.dispatch import run

        out = self.device.empty(call.shape, call.dtype) if call.out is None else call.out
        if 0 not in call.shape:
            run(self._choose(call), call.operation, call.arguments, out)
        return out


def _product(x: Array, w: Weights, dtype: DType) -> Call:
    return Call("linear", (x, w, None, None, None), (*x.shape[:-1], w.shape[0]), dtype, None)


def _convolution(x: Array, weight: Array, options: list[Any], shape: Shape, dtype: DType) -> Call:
    """A residual comes before the activation, so both are then left to another call."""
    bias, residual, window, groups, activation = options
    activation = activation if residual is None else None
    arguments = x.transpose(_TO_FIRST), weight, bias, window, groups, activation
    return Call("conv2d", arguments, _planes(shape), promote(dtype, weight.dtype), None)


def _pooling(kind: str, x: Array, window: Window, shape: Shape, dtype: DType) -> Call:
    return Call("pool2d", (kind, x.transpose(_TO_FIRST), window), _planes(shape), dtype, None)


def _planes(pixels: Shape) -> Shape:
    return tuple(pixels[axis] for axis in _TO_FIRST)


def _filter_shape(filters: Weights, window: Window) -> Shape:
    (outputs, inputs), (height, width) = filters.shape, window.size
    return outputs, inputs // (height * width), height, width


def _filter_dtype(filters: Weights, x: Array) -> DType:
    """That of x, if it is the filters' own. float32 holds any format's values."""
    is_own = {"f16": "float16", "bf16": "bfloat16"}.get(filters.format) == x.dtype.name
    return x.dtype if is_own else np.dtype(np.float32)


def _blank(shape: Shape, dtype: DType, beside: Array) -> Array:
    device = common_device([beside])
    return device.view(device.allocate(dtype.itemsize), shape, dtype, (0,) * len(shape), 0)
