"""What passes compute from constants, made once for all the traces of a function."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import numpy as np

from kernport.calls import ARRAY_TYPES
from kernport.ownership import frozen
from kernport_graph.passes.views import view_key

T = TypeVar("T")

#: Up to this size a constant is known by its contents, since each trace may make it anew.
_SMALL_BYTES = 1 << 14


class Constants:
    """Remembers each result for as long as some graph uses it."""

    def __init__(self) -> None:
        self._made: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def derive(self, make: Callable[..., T], *arguments: Any) -> T:
        """`make(*arguments)` for constants and hashable values. An array comes back read-only."""
        key = make, *(argument_key(each, is_constant=True) for each in arguments)
        if (result := self._made.get(key)) is None:
            result = make(*arguments)
            if isinstance(result, np.ndarray):
                frozen(result)
            # The key holds the arguments' addresses, which nothing else may take meanwhile.
            weakref.finalize(result, arguments.__len__).atexit = False
            result = self._made.setdefault(key, result)  # Threads that raced share one copy.
        return cast(T, result)


def argument_key(argument: Any, is_constant: bool) -> Hashable:
    """Equal for two arguments if either would give the same result."""
    if is_constant and isinstance(argument, np.ndarray) and argument.nbytes <= _SMALL_BYTES:
        return argument.dtype, argument.shape, argument.tobytes()
    if isinstance(argument, ARRAY_TYPES):
        return view_key(argument)
    # 1 equals 1.0, and 0.0 equals -0.0, yet each can give another result.
    return repr(argument) if isinstance(argument, float) else argument
