"""Python functions as compiled routines, and how their arguments reach them."""

import ctypes
import pkgutil
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from kernport_jit.language import Array, Pointer, Value, f32, loop
from kernport_jit.language.context import lowering
from kernport_jit.language.types import type_of

#: What a routine is specialized on: one entry for each argument.
Signature: TypeAlias = tuple[Hashable, ...]


class Routine:
    """A function `(words, first, second)` in the kernel language, compiled as it stands."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function, self.name = function, function.__name__

    def body(self, signature: Signature) -> Callable[[Pointer, Value, Value], None]:
        return self.function

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self.function.__module__}:{self.name}",)


class Kernel(Routine):
    """A function `(task, *arguments)` in the kernel language, run once for each task.

    Arrays, ints and floats arrive at run time, as `Array` and `Value`. Anything else is a constant,
    for each value of which the kernel is compiled anew. Tasks run in any order, on any thread.
    """

    def body(self, signature: Signature) -> Callable[[Pointer, Value, Value], None]:
        return partial(self._run_tasks, signature)

    def _run_tasks(self, signature: Signature, words: Pointer, start: Value, stop: Value) -> None:
        def read(kind: Any) -> Any:
            nonlocal words
            if isinstance(kind, _ArrayOf):
                array = Array(type_of(kind.dtype), words)
                words += array.words
                return array
            if kind is int or kind is float:
                number = words[0] if kind is int else words.view(f32)[0]
                words += 1
                return number
            if isinstance(kind, Parametric):
                return replace(kind, numbers=tuple(map(read, kind.numbers)))
            return kind

        with lowering().on_entry():
            arguments = [*map(read, signature)]
        for task in loop(start, stop):
            self.function(task, *arguments)


@dataclass(frozen=True)
class Parametric:
    """An argument that is a constant but for its `numbers`, which arrive at run time."""

    numbers: tuple[Any, ...]


class _ArrayOf(NamedTuple):
    dtype: np.dtype[Any]

    def __repr__(self) -> str:
        return f"Array[{self.dtype.name}]"


def encode(arguments: Sequence[Any]) -> tuple[Signature, list[int], list[int]]:
    """What a kernel is compiled for, the words that it is given, and which are addresses."""
    signature: list[Hashable] = []
    words: list[int] = []
    addresses: list[int] = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            signature.append(_ArrayOf(argument.dtype))
            addresses.append(len(words))
            words += address_of(argument), argument.ndim, *argument.shape, *argument.strides
        elif type(argument) is int or isinstance(argument, np.integer):
            signature.append(int)
            words.append(int(argument))
        elif isinstance(argument, float | np.floating):
            signature.append(float)
            words.append(int.from_bytes(ctypes.c_float(float(argument)), "little"))
        elif isinstance(argument, Parametric):
            kinds, numbers, _ = encode(argument.numbers)
            signature.append(replace(argument, numbers=kinds))
            words += numbers
        else:
            signature.append(argument)
    return tuple(signature), words, addresses


def address_of(array: np.ndarray[Any, Any]) -> int:
    """`array.ctypes.data`, several times faster: NumPy's ABI puts it after the object's header."""
    return ctypes.c_ssize_t.from_address(id(array) + object.__basicsize__).value
