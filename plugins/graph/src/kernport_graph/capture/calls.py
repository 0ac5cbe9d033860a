"""What a call makes a trace depend on, by the function that is called."""

import gc
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import (
    BuiltinFunctionType,
    FunctionType,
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
    *("asarray", "ascontiguousarray", "broadcast_to", "expand_dims", "frombuffer"),
}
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
    if author is Author.USER and type(function) is FunctionType:
        return FOLLOWED
    if isinstance(function, type) and (author is Author.USER or function in _ARRANGING):
        return reads.arrange(operands) if function is not partial else Unknown((*operands,))
    if _is_on_plain_values(function, operands):
        with suppress(Exception):
            return function(*arguments, **options)
    if kinds.only_reports(function):
        return None
    if kinds.asks_the_world(function):
        raise Unreplayable(f"it calls {getattr(function, '__name__', function)}")
    if type(function) is BuiltinFunctionType or isinstance(function, type):
        result = _built_in(reads, function, arguments, options)
        if result is not MISSING:
            return result
    if kinds.is_memoized(function):  # What it returns, it keeps.
        for array in reads.leaves(gc.get_referents(function)):
            if isinstance(array, np.ndarray):
                reads.guards.add_memory(array)
    if str(kinds.module_of(function)).startswith("numpy") or _is_array_method(function):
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
            return len(value) if type(value) in (*CONTAINERS, np.ndarray) else Unknown()
        case "type", [value]:
            if type(value) in (Tensor, Size):
                raise Unreplayable("it asks for the type of an array or a size")
            return value if type(value) is Unknown else type(value)
        case "isinstance", [Tensor() as value, classes] if not _is_unknown(classes):
            real = np.ones((), value.dtype)[() if value.is_scalar else ...]
            if isinstance(real, classes) and not isinstance(value, classes):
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
    if name == "get" and operands and reads.has_items(container, operands[0]):
        value = reads.load(container, guards.item, operands[0])
        return Unknown((*operands[1:],)) if value is MISSING else value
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
    written = operands[0] if name in ("fill", "copyto") else options.get("out")
    if isinstance(written, np.ndarray):
        reads.write(written, [])
    return _opaque(reads, [function, *operands])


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


def _is_array_method(function: Any) -> bool:
    return isinstance(getattr(function, "__self__", None), np.ndarray)


def _is_unknown(*values: Any) -> bool:
    return Unknown in map(type, values)


def _all_but_first_plain(operands: Sequence[Any]) -> bool:
    return all(kinds.is_basic(x) or isinstance(x, type | np.dtype) for x in operands[1:])
