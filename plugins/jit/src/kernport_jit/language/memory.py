"""Typed addresses, and the loads and stores through them. Elements must be aligned, vectors not."""

from typing import Any, NamedTuple

from kernport_jit.language.context import lowering
from kernport_jit.language.narrow import narrow, widen
from kernport_jit.language.types import Type, address, bf16, f16, f32, i32, i64, u16
from kernport_jit.language.values import (
    Operand,
    Value,
    as_value,
    intrinsic,
    lane_numbers,
    where,
)


class Span(NamedTuple):
    """A run of `lanes` elements from `start`. Memory is touched only where the mask holds."""

    start: Operand
    lanes: int
    mask: Value | None = None

    @classmethod
    def before(cls, stop: Operand, start: Operand, lanes: int) -> "Span":
        """The span from `start`, less any lanes at or past `stop`."""
        left = as_value(stop) - start
        count = where(left > lanes, lanes, left).to(i32)
        return cls(start, lanes, lane_numbers(lanes) < count)

    def fill(self, value: Value, outside: Operand) -> Value:
        """The value, with something else in the lanes that the mask leaves out."""
        return value if self.mask is None else where(self.mask, value, outside)


class Pointer:
    """Counts in elements. Index it with a number for a scalar, or with a `Span` for a vector.

    Masked-out lanes load as zero. `stride` is the bytes between elements that are not adjacent.
    """

    def __init__(self, element: Type, node: Any, stride: Value | None = None) -> None:
        self.element, self.node, self.stride = element, node, stride

    @classmethod
    def at(cls, location: Value, element: Type) -> "Pointer":
        """The pointer to an address that is held in an integer."""
        return cls(element, location.to(address).node)

    @property
    def location(self) -> Value:
        return Value(address, self.node).to(i64)

    def view(self, element: Type) -> "Pointer":
        return Pointer(element, self.node)

    def every(self, stride: Value | None) -> "Pointer":
        return Pointer(self.element, self.node, stride)

    def after(self, nbytes: Operand) -> "Pointer":
        node = lowering().offset(self.node, as_value(nbytes, i64).node)
        return Pointer(self.element, node, self.stride)

    def __add__(self, count: Operand) -> "Pointer":
        return self.after(count * (self.element.size if self.stride is None else self.stride))

    def __getitem__(self, index: Operand | Span) -> Value:
        span = index if isinstance(index, Span) else Span(index, 1)
        stored = self._stored.times(span.lanes)
        mask = None if span.mask is None else span.mask.node
        value = Value(stored, lowering().load(self._addresses(span), stored, mask))
        return widen(value, self.element) if self._is_narrow else value

    def __setitem__(self, index: Operand | Span, new: Operand) -> None:
        span = index if isinstance(index, Span) else Span(index, 1)
        value = as_value(new, (f32 if self._is_narrow else self.element).times(span.lanes))
        value = narrow(value, self.element) if self._is_narrow else value
        mask = None if span.mask is None else span.mask.node
        lowering().store(self._addresses(span), value.node, mask)

    def load(self, lanes: int) -> Value:
        return self[Span(0, lanes)]

    def store(self, value: Value) -> None:
        """Store a value as it is, whatever the pointer's own type."""
        lowering().store(self.node, value.node)

    def prefetch(self) -> None:
        """Start to bring the line into cache. Any address will do, mapped or not."""
        reading, nearest_cache, data = (as_value(flag, i32) for flag in (0, 3, 1))
        intrinsic("llvm.prefetch.p0", None, Value(address, self.node), reading, nearest_cache, data)

    def load_atomic(self) -> Value:
        return Value(self.element, lowering().load_atomic(self.node, self.element))

    def exchange(self, new: Operand) -> Value:
        """Store atomically, and return what was there."""
        return self._update("xchg", new)

    def fetch_add(self, amount: Operand) -> Value:
        """Add atomically, and return what was there."""
        return self._update("add", amount)

    def compare_exchange(self, old: Value, new: Value) -> Value:
        """Atomically store `new` if `old` is there, and return what was there."""
        return Value(self.element, lowering().compare_exchange(self.node, old.node, new.node))

    def _update(self, name: str, operand: Operand) -> Value:
        node = as_value(operand, self.element).node
        return Value(self.element, lowering().update_atomic(name, self.node, node))

    @property
    def _is_narrow(self) -> bool:
        return self.element in (f16, bf16)

    @property
    def _stored(self) -> Type:
        return u16 if self._is_narrow else self.element

    def _addresses(self, span: Span) -> Any:
        first = self + span.start
        if self.stride is None or span.lanes == 1:
            return first.node
        return (first.location + lane_numbers(span.lanes, i64) * self.stride).to(address).node


def scratch(element: Type, count: int) -> Pointer:
    """Uninitialized memory on the thread's stack, starting on a cache line."""
    return Pointer(element, lowering().reserve(element, count))
