"""Sorts the values and the code that a traced function may meet."""

import operator
import re
import sys
from collections import deque
from dataclasses import dataclass
from enum import Enum
from inspect import isroutine
from types import (
    BuiltinFunctionType,
    CodeType,
    EllipsisType,
    FunctionType,
    ModuleType,
    NoneType,
    SimpleNamespace,
    UnionType,
)
from typing import Any

import numpy as np

from kernport_graph.sizes import Size

CONTAINERS = tuple, list, dict, set, frozenset, deque

_PLAIN = NoneType, EllipsisType, bool, int, float, complex, str, bytes, range
_IMMUTABLE = (
    *_PLAIN[1:],
    *(type, ModuleType, CodeType, UnionType, Enum, re.Pattern, np.dtype, np.ufunc, np.generic),
    *(operator.itemgetter, operator.attrgetter),
)

_OUTPUT_MODULES = {"logging", "warnings", "_warnings", "pprint", "traceback"}
_INPUT_MODULES = {
    *("time", "datetime", "uuid", "secrets"),
    *("os", "posix", "nt", "io", "_io", "pathlib", "glob", "subprocess", "socket"),
    *("genericpath", "posixpath", "ntpath", "concurrent", "threading", "multiprocessing"),
}
_INPUT_FUNCTIONS = {"input", "eval", "exec", "globals", "load", "loadtxt", "genfromtxt", "fromfile"}


class Unreplayable(BaseException):
    """The function does something that no replay would repeat, as its text says.

    It must pass through whatever handlers the traced code has.
    """


@dataclass(frozen=True, eq=False)
class Unknown:
    """A value that the watcher has not seen. It may be, or hold, any part of its sources.

    All else that it was made from has been guarded in full.
    """

    sources: tuple[Any, ...] = ()


class Author(Enum):
    USER, KERNPORT, LIBRARY = range(3)


def author_of(module: object) -> Author:
    """Only the user's code is followed. Any library but NumPy and Python's own counts as such."""
    package = _package(module)
    if package.partition("_")[0] == "kernport":
        return Author.KERNPORT
    is_library = package in sys.stdlib_module_names or package in ("numpy", "ml_dtypes")
    return Author.LIBRARY if is_library or package.startswith("namedtuple_") else Author.USER


def module_of(function: Any) -> object:
    if type(function) is FunctionType:  # `wraps` changes `__module__`.
        return function.__globals__.get("__name__")
    if isinstance(owner := getattr(function, "__self__", None), type):
        return owner.__module__
    return getattr(function, "__module__", None) or type(function).__module__


def is_followed(function: Any) -> bool:
    return type(function) is FunctionType and author_of(module_of(function)) is Author.USER


def is_plain(value: Any) -> bool:
    """Whether its type and its text say all about it."""
    if type(value) is slice:
        return is_plain((value.start, value.stop, value.step))
    if type(value) is tuple:
        return all(map(is_plain, value))
    return type(value) in _PLAIN or issubclass(type(value), np.number | np.bool)


def is_basic(key: Any) -> bool:
    """Whether it holds only numbers, sizes and slices of them."""
    if type(key) is slice:
        return is_basic((key.start, key.stop, key.step))
    if type(key) is tuple:
        return all(map(is_basic, key))
    return type(key) is Size or (is_plain(key) and not isinstance(key, bool | np.bool | range))


def is_immutable(value: Any) -> bool:
    """As far as a trace can depend on it."""
    kind = type(value)
    if kind is NoneType or kind is object or issubclass(kind, _IMMUTABLE) or is_plain(value):
        return True
    return author_of(kind.__module__) is Author.KERNPORT or isroutine(value)


def is_key(value: Any) -> bool:
    """Whether a guard can hold on to it, to look it up again."""
    if type(value) is tuple:
        return all(map(is_key, value))
    return isinstance(value, Enum | type | np.dtype) or (
        is_plain(value) and type(value) is not slice
    )


def is_memoized(value: Any) -> bool:
    return hasattr(type(value), "cache_info")


def is_instance(value: Any) -> bool:
    """Whether all of its state is in its attributes."""
    *classes, _ = (kind := type(value)).__mro__
    if any(isinstance(vars(each).get("__new__"), BuiltinFunctionType) for each in classes):
        return kind is SimpleNamespace
    return any("__dict__" in vars(each) or "__slots__" in vars(each) for each in classes)


def is_array_like(value: Any) -> bool:
    if hasattr(type(value), "__array__"):
        return True
    try:
        memoryview(value).release()
    except (TypeError, ValueError):
        return False
    return True


def only_reports(function: Any) -> bool:
    return function is print or _package(module_of(function)) in _OUTPUT_MODULES


def asks_the_world(function: Any) -> bool:
    """Whether it reads the clock, a file or the like."""
    package, name = _package(module_of(function)), getattr(function, "__name__", "")
    return package in _INPUT_MODULES or (
        package in ("builtins", "numpy") and name in _INPUT_FUNCTIONS
    )


def _package(module: object) -> str:
    return str(module).partition(".")[0]
