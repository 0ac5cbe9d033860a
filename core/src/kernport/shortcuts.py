"""Makes a repeated call cost a dictionary look-up and one native call.

Checks, dispatch and a backend's planning depend only on shapes, strides, dtypes and options. So
when a call comes a second time it is recorded on stand-ins, and from then on that recording runs
on the new arrays' addresses.
"""

import inspect
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial, wraps
from operator import itemgetter
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from numpy.lib.array_utils import byte_bounds

from kernport.backend import Recording
from kernport.calls import Call
from kernport.devices import HOST, Array
from kernport.dispatch import contained, intercepting, interceptor
from kernport.expressions import Expression
from kernport.program import Program
from kernport.routing import MAX_REMEMBERED, Route, current_route
from kernport.views import View
from kernport.weights import Weights

Function = TypeVar("Function", bound=Callable[..., Any])
Shortcut: TypeAlias = Callable[[tuple[Any, ...]], Any]

_BY_VALUE = frozenset({type(None), bool, int, str, type, Expression})
_WORTH_ALIGNING = 1 << 19
_NARROW, _WIDEST_STAND_IN = 1 << 20, 1 << 28  # In bytes, from the first element to the last.
#: A table's entry is one of these, or a shortcut with what has to live as long as it does.
_SEEN_ONCE, _IMPOSSIBLE = None, False


def operation(function: Function) -> Function:
    """Make a public operation quick to call again. A result with no axes becomes a scalar."""
    out_parameter = list(inspect.signature(function).parameters.values())[-1]
    positional = out_parameter.name == "out" and out_parameter.kind != out_parameter.KEYWORD_ONLY
    out_position = function.__code__.co_argcount - 1 if positional else 1 << 30

    @wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        if is_direct := interceptor.get() is None:
            route = current_route()
            values = (*arguments, *options.values()) if options else arguments
            key = function, route.fingerprint(values)
            if known := route.shortcuts.get(key + tuple(options) if options else key):
                return known[0](values)
        out = arguments[out_position] if len(arguments) > out_position else options.get("out")
        if not is_direct:
            result = function(*arguments, **options)
            return _scalar_view(result) if out is None else result
        signature = _signature([function, *options], values, out)
        if known := route.shortcuts.get(signature, _IMPOSSIBLE):
            return known[0](values)
        result = function(*arguments, **options)
        if known is _SEEN_ONCE:
            _remember(route, signature, function, [*options], values, out)
        elif signature is not None and signature not in route.shortcuts:
            if len(route.shortcuts) >= MAX_REMEMBERED:
                route.shortcuts.clear()
            route.shortcuts[signature] = _SEEN_ONCE
        return _scalar(result) if out is None else result

    return cast(Function, wrapper)


def _signature(key: list[Any], values: Sequence[Any], out: Any) -> Hashable:
    """All that the checks and the planning depend on, or None if that is not known."""
    for value in values:
        kind = type(value)
        if kind is np.ndarray and value.flags.aligned:
            key += value.shape, value.strides, value.dtype
            if out is not None and not _clear_of(out, value, key):
                return None
        elif kind in _BY_VALUE or _is_sizes(value):
            key += kind, value
        elif kind is float:
            key += float, value.hex()
        elif kind is Weights:
            key += kind, id(value), value.format, value.shape
        else:
            return None
    return len(values), *key


def _clear_of(out: Any, array: Array, key: list[Any]) -> bool:
    """Whether an argument is the writable `out` itself, or else apart from it."""
    key.append(array is out)
    if array is out:
        return bool(out.flags.writeable)
    return type(out) is np.ndarray and not np.may_share_memory(array, out)


def _is_sizes(value: Any) -> bool:
    return type(value) is tuple and all(type(each) is int or _is_sizes(each) for each in value)


def _scalar(result: Any) -> Any:
    if type(result) is np.ndarray:
        return result if result.ndim else result[()]
    return _scalar_view(result)


def _scalar_view(result: Any) -> Any:
    no_axes = isinstance(result, View) and not result.ndim
    return replace(result, is_scalar=True) if no_axes else result


def _call(function: Callable[..., Any], names: list[str], values: Sequence[Any]) -> Any:
    split = len(values) - len(names)
    return function(*values[:split], **dict(zip(names, values[split:], strict=True)))


def _remember(
    route: Route,
    signature: Hashable,
    function: Callable[..., Any],
    names: list[str],
    values: tuple[Any, ...],
    out: Any,
) -> None:
    table = route.shortcuts
    table[signature] = _IMPOSSIBLE
    arrays = [value for value in values if type(value) is np.ndarray]
    is_plain = all(array.dtype.isnative and array.size for array in arrays)
    if is_plain and (recorded := _record(partial(_call, function, names), values, out)):
        shortcut, recording = recorded
        keys = [signature]
        # The id of dead weights may be another's next, and the shortcut keeps their packed form.
        forget = partial(_forget, table, keys)
        watchers = [weakref.ref(x, forget) for x in values if type(x) is Weights]
        table[signature] = shortcut, watchers
        # A fingerprint does not show whether `out` overlaps an argument.
        if out is None and (fingerprint := recording.fingerprinter()):
            route.fingerprint = fingerprint
            # It holds addresses, which nothing else may take meanwhile.
            held = (
                [x.dtype for x in arrays],
                [x for x in values if type(x) not in (np.ndarray, Weights)],
            )
            if key := fingerprint(values):
                keys.append((function, key, *names))
                table[keys[-1]] = shortcut, watchers, held


def _forget(table: dict[Hashable, Any], keys: list[Hashable], _: object) -> None:
    for key in keys:
        table.pop(key, None)


@contained
def _record(
    function: Shortcut, values: Sequence[Any], out: Any
) -> tuple[Shortcut, Recording] | None:
    buffers: list[Array] = []
    calls: list[Call] = []

    def note(call: Call) -> Array:
        if call.out is None:
            buffers.append(np.empty(call.shape, call.dtype))
            call = call._replace(out=buffers[-1])
        calls.append(call)
        return call.out

    if (stand_ins := _stand_ins(values, out)) is None:
        return None
    with intercepting(note):
        result = function(tuple(stand_ins))
    written = [at for at, x in enumerate(stand_ins) if x is result]
    if not (replay := (program := Program(calls)).relocatable([*stand_ins, *buffers])):
        return None
    return _shortcut(replay, buffers, written, result), program.recordings[0]


def _shortcut(replay: Shortcut, buffers: list[Array], written: list[int], result: Any) -> Shortcut:
    layouts = [(buffer.shape, buffer.dtype) for buffer in buffers]
    if written:
        return partial(_run, replay, layouts, itemgetter(written[0]))
    if (
        len(buffers) == 1
        and type(result) is np.ndarray
        and result.flags.c_contiguous
        and result.size == buffers[0].size
    ):
        empty = np.empty if result.nbytes < _WORTH_ALIGNING else _aligned
        return partial(_run_into_new, replay, empty, result.shape, result.dtype)
    return partial(_run, replay, layouts, _finder(result, buffers))


def _run_into_new(replay: Shortcut, empty: Any, shape: Any, dtype: Any, values: Any) -> Any:
    result = empty(shape, dtype)
    replay(values + (result,))  # noqa: RUF005  Quicker than unpacking.
    return result if shape else result[()]


def _aligned(shape: Any, dtype: Any) -> Array:
    """NumPy aligns to 16 bytes, and then every other vector stored straddles two cache lines."""
    return np.ndarray(shape, dtype, HOST.allocate(math.prod(shape) * dtype.itemsize))


def _run(replay: Shortcut, layouts: list[Any], find: Shortcut, values: tuple[Any, ...]) -> Any:
    if layouts:
        values = (*values, *[np.empty(*layout) for layout in layouts])
    replay(values)
    return find(values)


def _finder(result: Any, buffers: list[Array]) -> Shortcut:
    """Makes the same views of new buffers, which come last among a call's arrays."""
    if isinstance(result, tuple):
        parts = [_finder(part, buffers) for part in result]
        return lambda arrays: tuple([part(arrays) for part in parts])
    at = next(at for at in range(-len(buffers), 0) if np.may_share_memory(result, buffers[at]))
    shape, dtype, strides = result.shape, result.dtype, result.strides
    offset = result.ctypes.data - buffers[at].ctypes.data
    return lambda arrays: _scalar(np.ndarray(shape, dtype, arrays[at], offset, strides))


def _stand_ins(values: Sequence[Any], out: Any) -> list[Any] | None:
    """The values, with arrays whose addresses tell them apart, or None if that takes much memory.

    One array passed twice may be two arrays next time, unless it is `out`, as the key then says.
    Recording runs nothing, so an array that overlaps no other can stand for itself.
    """
    stand_ins: list[Any] = []
    taken: list[Array] = []
    for value in values:
        if type(value) is np.ndarray and value is not out:
            low, high = byte_bounds(value)
            if high - low > _NARROW and not any(np.may_share_memory(value, x) for x in taken):
                taken.append(value)
            elif high - low > _WIDEST_STAND_IN:
                return None
            else:  # The system gives zeros no memory unless they are read.
                memory, start = np.zeros(high - low, np.uint8), value.ctypes.data - low
                value = np.ndarray(value.shape, value.dtype, memory, start, value.strides)
        stand_ins.append(value)
    return stand_ins
