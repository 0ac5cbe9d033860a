"""How a NumPy array looks from inside a kernel. Its dtype is fixed; all else comes at run time."""

from typing import Annotated, TypeAlias

from kernport_jit.language.context import lowering
from kernport_jit.language.control import loop, when
from kernport_jit.language.memory import Pointer
from kernport_jit.language.types import Type
from kernport_jit.language.values import Operand, Value, Var, where


class _PerAxis:
    """One number for each axis, indexed like a tuple. An axis given at run time is negative."""

    def __init__(self, numbers: Pointer, ndim: Value) -> None:
        self._numbers, self._ndim = numbers, ndim

    def __getitem__(self, axis: int | Value) -> Value:
        if isinstance(axis, Value):
            return self._numbers[self._ndim + axis]
        with lowering().on_entry():
            return self._numbers[self._ndim + axis if axis < 0 else axis]


class Array:
    """Described by these words: its address, its number of axes, its shape and its byte strides."""

    def __init__(self, element: Type, words: Pointer) -> None:
        self.data, self.ndim = Pointer.at(words[0], element), words[1]
        self.shape = _PerAxis(words + 2, self.ndim)
        self.strides = _PerAxis(words + (2 + self.ndim), self.ndim)
        self.words = 2 + 2 * self.ndim

    def at(self, *indices: Operand) -> Pointer:
        """Index the leading axes. The pointer takes the last axis to be contiguous."""
        pointer = self.data
        for axis, index in enumerate(indices):
            pointer = pointer.after(index * self.strides[axis])
        return pointer

    def row(self, index: Value, like: "Array | None" = None, inner: int = 1) -> Pointer:
        """Count through all but the `inner` last axes, having broadcast them to those of `like`."""
        shape = (like or self).shape
        left, offset = Var(index), Var(0)
        for depth in loop(inner, self.ndim):
            axis = -1 - depth
            position, left.value = Var(left.value), 0
            with when(position.value >= shape[axis]):  # Division is slow, and a matrix needs none.
                left.value, position.value = divmod(position.value, shape[axis])
            offset.value += where(self.shape[axis] > 1, position.value * self.strides[axis], 0)
        return self.data.after(offset.value)


#: An array too large to convert for each call, such as weights or a cache. Kernels that are built
#: ahead of time take these in each dtype, and their other arrays in float32 alone.
Stored: TypeAlias = Annotated[Array, "stored"]
