"""Carries a checked call to its backend, or to whoever is intercepting calls."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from kernport.arguments import as_destination, check_out, is_aligned, is_dense, is_same, overlap
from kernport.backend import Backend
from kernport.calls import ARRAY_TYPES, IN_PLACE, Call
from kernport.devices import HOST, Array, DeviceArray, common_device, device_of, move, transfer
from kernport.dtypes import DType
from kernport.errors import InvalidArgument, ShapeError
from kernport.routing import current_route
from kernport.views import Shape, View, reshaped_strides

P = ParamSpec("P")
R = TypeVar("R")
Handler = Callable[[Call], Array]

interceptor: ContextVar[Handler | None] = ContextVar("interceptor", default=None)


def dispatch(
    operation: str,
    arguments: tuple[Any, ...],
    shape: Shape,
    dtype: DType,
    out: Array | None,
    updatable: Sequence[Array] = (),
) -> Array:
    """Perform an operation whose arguments are checked and whose result has this shape and dtype.

    Copies stand in for an `out` that breaks the contract in `Compute`. `out` may be one of the
    `updatable` arguments, each element of which is needed only for the result in its own place.
    """
    if out is not None:
        check_out(out := as_destination(out), shape, dtype)
        dtype = out.dtype
        if operation in IN_PLACE:
            arguments = tuple(_copy(x) if overlap(x, out) else x for x in arguments)
        elif not is_dense(out) or _clashes(arguments, updatable, out):
            return _copy(dispatch(operation, arguments, shape, dtype, None), out)
    return (interceptor.get() or _execute)(Call(operation, arguments, shape, dtype, out))


def _clashes(arguments: tuple[Any, ...], updatable: Sequence[Array], out: Array) -> bool:
    harmless = sum(overlap(x, out) and is_same(x, out) for x in updatable)
    return sum(overlap(x, out) for x in arguments) > harmless


def reshape(x: Array, shape: Shape) -> Array:
    """`x.reshape(shape)`, with any copy made by an operation, so that a replay makes it again."""
    if reshaped_strides(x.shape, x.strides, shape, x.dtype.itemsize) is None:
        x = _copy(x)
    return x.reshape(shape)


def contained(function: Callable[P, R]) -> Callable[P, R]:
    """Keep the context variables that a function sets from outliving its call.

    A `with` block cannot: Ctrl-C may come between the setting and the `try`. An interceptor left
    behind would then swallow every later call, so each way into one leads through this.
    """

    @wraps(function)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> R:
        return copy_context().run(function, *arguments, **options)

    return wrapper


@contextmanager
def intercepting(handler: Handler | None) -> Iterator[None]:
    """Within this thread or task, give each call to the handler instead of running it."""
    token = interceptor.set(handler)
    try:
        yield
    finally:
        interceptor.reset(token)


def intercepted() -> bool:
    return interceptor.get() is not None


def _execute(call: Call) -> Array:
    route, out = current_route(), call.out
    if out is None:
        out = common_device(call.arguments).empty(call.shape, call.dtype)
    if route.timer:
        from kernport.program import Program

        Program([call._replace(out=out)]).run()
    elif 0 not in call.shape:
        run(route.choose(call), call.operation, call.arguments, out)
    return out


def run(backend: Backend, operation: str, arguments: tuple[Any, ...], out: Array) -> None:
    """Run one method, moving arrays to the backend's device and the result back."""
    device, target = backend.device, out
    if device is not HOST or any(isinstance(x, View) for x in (*arguments, out)):
        _check_concrete(*arguments, out)
        arguments = tuple(move(x, device) if isinstance(x, ARRAY_TYPES) else x for x in arguments)
        if operation in IN_PLACE:
            target = move(out, device)
        elif device_of(out) is not device:
            target = device.empty(out.shape, out.dtype)
    if not is_aligned(target):
        target = target.copy()
    arguments = tuple(
        x.copy("K") if type(x) is np.ndarray and not x.flags.aligned else x for x in arguments
    )
    result = getattr(backend, operation)(*arguments, out=target)
    if result is None:
        result = target
    if result is not out:
        if np.shape(result) != out.shape:
            raise ShapeError(
                f"{backend.name}.{operation} returned shape {np.shape(result)}, not {out.shape}"
            )
        transfer(result, out)


def _check_concrete(*values: Any) -> None:
    for value in values:
        if isinstance(value, View) and not isinstance(value, DeviceArray):
            raise InvalidArgument(f"{value!r} has no values outside the trace that made it")


def _copy(x: Array, out: Array | None = None) -> Array:
    return dispatch("copy", (x,), x.shape, x.dtype, out)
