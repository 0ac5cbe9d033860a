"""Whose memory an array views, and whether anyone can still write to it."""

import sys
from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

#: By a base's id, the view that was once the only way to it, as in `np.arange(6).reshape(2, 3)`.
#: Later views come from that one, and so its flag speaks for the base.
_sole_views: WeakValueDictionary[int, NDArray[Any]] = WeakValueDictionary()


def bases(array: Any) -> Iterator[Any]:
    """The array, what it is a view of, and so on down to the owner of the memory."""
    while array is not None:
        yield array
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)


def owner_of(array: NDArray[Any]) -> Any:
    *_, owner = bases(array)
    return owner


def is_frozen(array: NDArray[Any]) -> bool:
    """Whether it is read-only, and no mere view of memory that others can write to."""
    if array.flags.writeable:
        return False
    if isinstance(array.base, np.ndarray) and sys.getrefcount(array.base) == 2:
        _sole_views[id(array.base)] = array
    for base in bases(array):
        if isinstance(base, np.ndarray) and _sole_views.get(id(base), base).flags.writeable:
            return False
    try:
        return isinstance(base, np.ndarray) or memoryview(base).readonly
    except TypeError:  # Another library's array, which has no such flag.
        return False


def frozen(array: NDArray[Any]) -> NDArray[Any]:
    """Make an array read-only together with its memory, which nobody else may hold."""
    for base in bases(array):
        if isinstance(base, np.ndarray):
            base.flags.writeable = False
    return array
