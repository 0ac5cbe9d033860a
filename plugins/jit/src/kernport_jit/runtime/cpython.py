"""Compiled routines as Python's own built-in functions, whose call costs a fraction of cffi's.

They hold the GIL, and read tuples, floats and arrays where C extensions do through the macros of
CPython and NumPy.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from kernport_jit.kernel import Routine
from kernport_jit.language import (
    Operand,
    Pointer,
    Value,
    Var,
    as_value,
    call,
    finish,
    i32,
    i64,
    loop,
    scratch,
    when,
)

_HEADER = object.__basicsize__  # Its last word is the type.
_ONE_ARGUMENT = 0x0008  # METH_O
_ALIGNED = 0x0100  # NPY_ARRAY_ALIGNED
_DATA, _AXES, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(7)  # The words of an array.
_BASIC_SIZE = 2  # The word of a type, after its size and its name.
_MAX_WORDS = 1024

_FUNCTIONS = (
    "PyBytes_FromStringAndSize",
    "PyLong_FromLongLong",
    "PyObject_CallOneArg",
    "Py_DecRef",
    "Py_NewRef",
)
_OBJECTS = None, float, np.ndarray


def location_of(name: str) -> int:
    """Of a function of the interpreter."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


class Builtin:
    """What a routine `(state, argument, _)` that `as_builtin` has wrapped can reach."""

    def __init__(self, state: Pointer) -> None:
        self._items = items_of(state.location)
        self._words = contents_of(self._items[0])

    def given(self, index: int) -> Value:
        return self._items[1 + index]

    def known(self, constant: object) -> Value:
        return self._words[len(_FUNCTIONS) + _OBJECTS.index(constant)]

    def call(self, name: str, *operands: Operand) -> Value:
        return call(self._words[_FUNCTIONS.index(name)], i64, *map(as_value, operands))


def items_of(items: Value) -> Pointer:
    """Those of a tuple, which is not of a subclass."""
    return Pointer.at(items + _basic_size(items), i64)


def contents_of(data: Value) -> Pointer:
    """Those of a bytes object, as words."""
    return Pointer.at(data + _basic_size(data) - 1, i64)


def data_of(array: Value) -> Value:
    return _fields(array)[_DATA]


def _basic_size(instance: Value) -> Value:
    """Read as the code runs, since cached and prebuilt code serves every version of Python."""
    return _fields(_fields(instance)[-1])[_BASIC_SIZE]


def _fields(instance: Value) -> Pointer:
    return Pointer.at(instance + _HEADER, i64)


@Routine
def fingerprint(state: Pointer, values: Value, _: Value) -> None:
    """Bytes that tell a tuple's arrays by layout, floats by bits, and the rest by identity."""
    python, words, count = Builtin(state), scratch(i64, _MAX_WORDS), Var(0)

    def add(word: Value) -> None:
        with when(count.value == _MAX_WORDS):
            finish(python.call("Py_NewRef", python.known(None)))
        words[count.value] = word
        count.value += 1

    for index in loop(_fields(values)[0]):
        fields = _fields(value := items_of(values)[index])
        add(kind := fields[-1])
        with when(kind == python.known(np.ndarray)):
            axes, flags = ((fields + each).view(i32)[0].to(i64) for each in (_AXES, _FLAGS))
            add(fields[_DTYPE])
            add(axes | flags & _ALIGNED)
            for axis in loop(axes):
                add(Pointer.at(fields[_SHAPE], i64)[axis])
                add(Pointer.at(fields[_STRIDES], i64)[axis])
        with when(kind == python.known(float)):
            add(fields[0])
        with when((kind != python.known(np.ndarray)) & (kind != python.known(float))):
            add(value)
    finish(python.call("PyBytes_FromStringAndSize", words.location, count.value * i64.size))


def as_builtin(address: int, *given: object) -> Callable[[tuple[Any, ...]], Any]:
    """A function of one tuple. It keeps what it is given alive."""
    made: Callable[[tuple[Any, ...]], Any] = _new_function()(
        _definition(address), (_addresses(), *given), None
    )
    return made


@cache
def _addresses() -> bytes:
    return np.array([*map(location_of, _FUNCTIONS), *map(id, _OBJECTS)], np.int64).tobytes()


@cache
def _new_function() -> Any:
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    return signature(location_of("PyCFunction_NewEx"))


@cache
def _definition(address: int) -> int:
    """A PyMethodDef. It is never freed, as its functions read it while the interpreter exits."""
    allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(location_of("PyMem_RawMalloc"))
    name = b"kernport\0"
    start: int = allocate(32 + len(name))
    content = np.array([start + 32, address, _ONE_ARGUMENT, 0], np.int64).tobytes() + name
    ctypes.memmove(start, content, len(content))
    return start
