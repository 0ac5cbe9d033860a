"""Asks what a call would do, without running it."""

from collections.abc import Callable
from typing import Any, NoReturn

from kernport import operations
from kernport.calls import Call
from kernport.dispatch import contained, intercepting
from kernport.errors import InvalidArgument, unknown
from kernport.routing import current_route


class _Caught(Exception):
    def __init__(self, call: Call) -> None:
        self.call = call


def _catch(call: Call) -> NoReturn:
    raise _Caught(call)


@contained
def describe(function: Callable[..., Any], *arguments: Any, **options: Any) -> Call:
    """The call that a public function makes of these arguments."""
    try:
        with intercepting(_catch):
            function(*arguments, **options)
    except _Caught as caught:
        return caught.call
    raise InvalidArgument(f"{function.__name__} calls no operation")


def which(operation: str, *arguments: Any, **options: Any) -> str:
    """The name of the backend that would run `kernport.<operation>(*arguments, **options)`."""
    operation = {"quantize": "quantize_rows"}.get(operation, operation)
    if operation not in operations.__all__:
        raise InvalidArgument(unknown("operation", operation, operations.__all__))
    call = describe(getattr(operations, operation), *arguments, **options)
    return current_route().choose(call).name
