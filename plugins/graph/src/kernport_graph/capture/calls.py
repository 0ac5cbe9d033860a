"""What a call makes a trace depend on, by the function that is called."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import (
    BuiltinFunctionType,
    ModuleType,
)
from typing import Any

import numpy as np

from kernport.ownership import owner_of
from kernport.views import View
from kernport_graph.capture import guards, kinds
from kernport_graph.capture.guards import MISSING
from kernport_graph.capture.kinds import CONTAINERS, Author, Unknown, Unreplayable
from kernport_graph.capture.reads import FOLLOWED, Later, Reads
from kernport_graph.graph import Tensor
from kernport_graph.sizes import Size

#: These pass their operands on, or their operands' items, without looking into any array.
_ARRANGING: set[Any] = {*CONTAINERS, zip, enumerate, reversed, partial}
#: These give a view of an array where they can, and write nothing.
_VIEWING = {
    *("reshape", "transpose", "swapaxes", "squeeze", "ravel", "view", "moveaxis", "flip", "split"),
    *("asarray", "ascontiguousarray", "broadcast_to", "expand_dims", "frombuffer", "astype"),
}
#: These write to their first operand, the last two only as methods.
_WRITING = {"fill", "copyto", "at", "put", "place", "putmask", "put_along_axis", "fill_diagonal"}
_WRITING |= {"shuffle", "sort", "partition"}
#: These look at an array's layout and not at its contents.
_MEASURING = {"shape", "ndim", "size", "zeros_like", "ones_like", "empty_like", "result_type"}
#: The methods of containers that change nothing.
_QUERYING = {"get", "keys", "values", "items", "copy", "index", "count"}


def call(reads: Reads, function: Any, arguments: list[Any], options: Mapping[str, Any]) -> Any:
    function, arguments, options = reads.unwrapped(function, arguments, options)
    operands = [*arguments, *options.values()]
    if type(function) is Unknown:
        return _opaque(reads, [function, *operands])
    author = kinds.author_of(kinds.module_of(function))
    if author is Author.KERNPORT:
        return reads.hand_over(operands)
    if kinds.is_followed(function):
        return FOLLOWED
    if isinstance(function, type) and (author is Author.USER or function in _ARRANGING):
        return reads.arrange(operands) if function is not partial else Unknown((*operands,))
    if _is_on_plain_values(function, operands):
        with suppress(Exception):
            return function(*arguments, **options)
    if kinds.only_reports(function):
        return None
    if kinds.is_memoized(function):
        return _memoized(reads, function, arguments, options)
    # Another library's compiled code may do anything.
    is_foreign = author is Author.USER and not isinstance(function, np.ufunc)
    if is_foreign or kinds.asks_the_world(function):
        raise Unreplayable(f"it calls {getattr(function, '__name__', function)}")
    if type(function) is BuiltinFunctionType or isinstance(function, type):
        result = _built_in(reads, function, arguments, options)
        if result is not MISSING:
            return result
    if function is object.__setattr__:
        return _built_in(reads, setattr, arguments, options)
    if kinds.module_of(function) in ("_heapq", "_bisect") and operands:
        reads.change(operands[0])
    if hasattr(function, "dispatch") and Tensor in map(type, operands):  # `singledispatch`
        raise Unreplayable("it asks for the type of an array")
    if str(kinds.module_of(function)).startswith("numpy") or _is_numpy_method(function):
        return _numpy(reads, function, arguments, options)
    return _opaque(reads, [function, *operands])


def _built_in(reads: Reads, function: Any, arguments: list[Any], options: Mapping[str, Any]) -> Any:
    receiver, name = getattr(function, "__self__", None), function.__name__
    if isinstance(receiver, CONTAINERS):
        receiver = reads.load(function, guards.attribute, "__self__")
        return _container_method(reads, receiver, name, [*arguments, *options.values()])
    if kinds.module_of(function) != "builtins" or not isinstance(receiver, ModuleType | None):
        return MISSING
    match name, arguments:
        case "getattr" | "hasattr", [Tensor() as holder, str(key), *_] if not hasattr(holder, key):
            if hasattr(np.ndarray, key):
                raise Unreplayable(f"it asks whether an array has {key!r}")
        case "getattr" | "hasattr", [holder, str(key), *default]:
            value = reads.attribute(holder, key)
            if name == "hasattr" and not isinstance(value, Later):
                return Unknown()
            is_missing = type(value) is Unknown and default
            return Unknown((value, *default)) if is_missing else value
        case "setattr", [holder, str(key), value]:
            reads.store(holder, guards.attribute, key, value)
        case "vars", [holder]:
            return reads.attribute(holder, "__dict__")
        case "len", [value]:
            reads.test(None if isinstance(value, np.ndarray | View) else value)
            return len(value) if type(value) in (*CONTAINERS, np.ndarray, Tensor) else Unknown()
        case "type", [value]:
            if type(value) in (Tensor, Size):
                raise Unreplayable("it asks for the type of an array or a size")
            return value if type(value) is Unknown else type(value)
        case "isinstance", [Tensor() as value, classes]:
            real = np.ones((), value.dtype)[() if value.is_scalar else ...]
            if _is_unknown(classes) or isinstance(real, classes) > isinstance(value, classes):
                raise Unreplayable("it asks whether an array is NumPy's")
        case "isinstance" | "issubclass" | "callable" | "id", _:
            pass
        case "iter" | "next", _:
            return reads.arrange(arguments)
        case "slice" | "super", _ if arguments and not _is_unknown(*arguments):
            with suppress(TypeError):
                return function(*arguments)
        case _:
            return MISSING
    return Unknown()


def _container_method(reads: Reads, container: Any, name: str, operands: list[Any]) -> Any:
    if name in ("get", "setdefault") and operands and reads.has_items(container, operands[0]):
        if (value := reads.load(container, guards.item, operands[0])) is not MISSING:
            return value
        if name == "get":
            return operands[1] if operands[1:] else None
    if name == "append":
        reads.append(container, Unknown((*operands,)))
    elif name not in _QUERYING:
        reads.change(container)
    if name in ("append", "insert", "add"):
        return None
    return reads.arrange([container, *operands])


def _numpy(reads: Reads, function: Any, arguments: list[Any], options: Mapping[str, Any]) -> Any:
    name, is_method = getattr(function, "__name__", ""), _is_array_method(function)
    receiver = [reads.load(function, guards.attribute, "__self__")] if is_method else []
    operands = [*receiver, *arguments, *options.values()]
    leaves = reads.leaves(operands)
    if name == "isscalar" and any(type(x) is Tensor and x.is_scalar for x in leaves):
        raise Unreplayable("it asks for the type of an array")
    if Tensor in map(type, leaves):
        return reads.hand_over(operands)
    if name in _MEASURING:
        return Unknown()
    if name in _VIEWING and not _is_unknown(*operands) and _all_but_first_plain(operands):
        with suppress(Exception):
            views = function(*arguments, **options)
            first = views[0] if type(views) is list else views
            if owner_of(first) is owner_of(operands[0]):
                return views
    written = [options.get("out"), *arguments[getattr(function, "nin", len(arguments)) :]]
    if name in _WRITING and (is_method or name not in ("sort", "partition")):
        written.append(operands[0])
    for array in reads.leaves(written):
        if isinstance(array, np.ndarray):
            reads.write(array, [])
    return _opaque(reads, [function, *operands])


def _memoized(reads: Reads, function: Any, arguments: list[Any], options: Mapping[str, Any]) -> Any:
    """Its result is state from outside, like a global."""
    key = tuple(int(x) if type(x) is Size else x for x in arguments), tuple(options.items())
    if _is_unknown(*arguments, *options.values()):
        raise Unreplayable(f"it calls {function.__name__} on what could not be followed")
    reads.guards.add_root(function)
    return reads.load(function, guards.memo, key)


def _opaque(reads: Reads, operands: Sequence[Any]) -> Later:
    reads.use(operands)

    def result(returned: list[Any]) -> Unknown:
        reads.use(returned)
        return Unknown(tuple(x for x in returned if type(x) is Tensor))

    return Later(result)


def _is_on_plain_values(function: Any, operands: Sequence[Any]) -> bool:
    """Such as make an index or a key."""
    is_pure = isinstance(getattr(function, "__self__", None), str) or any(
        function is each for each in (str, int, min, max, abs)
    )
    return is_pure and all(map(kinds.is_plain, operands))


def _is_numpy_method(function: Any) -> bool:
    return isinstance(getattr(function, "__self__", None), np.ndarray | np.ufunc)


def _is_array_method(function: Any) -> bool:
    return isinstance(getattr(function, "__self__", None), np.ndarray)


def _is_unknown(*values: Any) -> bool:
    return Unknown in map(type, values)


def _all_but_first_plain(operands: Sequence[Any]) -> bool:
    return all(kinds.is_basic(x) or kinds.is_key(x) for x in operands[1:])
