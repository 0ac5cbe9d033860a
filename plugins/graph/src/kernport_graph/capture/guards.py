"""The variables, attributes and items that a trace has read, and the check that they still hold.

A guard is a path from an argument or a module to a value. It refers to objects weakly, and to
containers not at all, so that it keeps nothing alive.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from enum import Enum
from operator import is_
from types import CellType, MethodType, ModuleType
from typing import Any, TypeAlias, cast

import numpy as np

from kernport.dispatch import contained, intercepting
from kernport.exchange import to_array
from kernport.ownership import is_frozen, owner_of
from kernport_graph.capture.kinds import CONTAINERS, is_instance, is_plain

#: What a getter gives where there is no such attribute or item.
MISSING: Any = object()

Getter: TypeAlias = Callable[[Any, Any], Any]


def attribute(holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name)
    except (AttributeError, ValueError):  # The latter for an empty cell.
        return MISSING


def method(holder: Any, name: str) -> Any:
    """The function alone, since each reading binds it anew."""
    return getattr(attribute(holder, name), "__func__", MISSING)


def cell(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)]


def item(holder: Any, key: Any) -> Any:
    if isinstance(holder, dict):
        return dict.get(holder, key, MISSING)
    return holder[key] if -len(holder) <= key < len(holder) else MISSING


def length(holder: Any, _: None) -> int:
    return len(holder)


def members(holder: Any, _: None) -> tuple[Any, ...]:
    """A dict's keys, or any other container's items."""
    return tuple(holder)


def contains(holder: Any, key: Any) -> bool:
    return key in holder


def own(holder: Any, name: str) -> Any:
    """An attribute that is not inherited."""
    return getattr(holder, "__dict__", {}).get(name, MISSING)


@contained
def memo(function: Any, key: tuple[tuple[Any, ...], tuple[Any, ...]]) -> Any:
    """What a function under `functools.cache` keeps. That outlasts a trace, so is not traced."""
    with intercepting(None):
        return function(*key[0], **dict(key[1]))


def layout(foreign: Any, _: None) -> Any:
    """Where another library's array lies."""
    array = to_array(foreign)
    return array.ctypes.data, array.shape, array.strides, array.dtype.str


def _is_writable(array: Any, _: None) -> bool:
    return bool(array.flags.writeable)


def _itself(_: Any, value: Any) -> Any:
    return value


#: A model has hundreds of guards, and each call checks them all, so they become one function. Its
#: text holds only these forms: `h` is a holder, `k` a key, `v` a value and `e` what is expected.
_FETCHES: dict[Getter, str] = {
    attribute: "getattr({h}, {k})",
    method: "getattr({h}, {k}).__func__",
    item: "{h}[{k}]",
    length: "len({h})",
    _is_writable: "{h}.flags.writeable",
    _itself: "{k}",
}
_SAME, _EQUAL = "{v} is {e}", "{v} is {e} or is_equal({v}, {e})"
_REFERENT, _OF_TYPE = "{v} is {e}() is not None", "type({v}) is {e}()"


class Verdict(Enum):
    HOLD = 0
    #: A number or a flag is another. It may well come back.
    CHANGED = 1
    #: An object has been replaced.
    OBSOLETE = 2


class Guards:
    """An object that a path leads to is *outside*: it was there before the call, and stays."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self._roots = self._places = len(roots)
        self._lines: list[str] = []
        self._names: dict[str, Any] = {"is_equal": is_equal, **Verdict.__members__}
        # These serve only while the function is traced.
        self._outside: dict[int, tuple[int, Any]] = {}
        self._kinds: dict[int, type] = {}
        self._memory: dict[int, Any] = {}
        self._seen: dict[Hashable, Any] = {}
        self._counted: dict[tuple[int, Getter, Any], Any] = {}
        for place, root in enumerate(roots):
            self._admit(root, place)

    def seal(self) -> Callable[..., Verdict]:
        """Let go of the objects, and give the function that checks a later call's roots."""
        roots = ", ".join(f"v{place}" for place in range(self._roots))
        body = "".join(f"  {line}\n" for line in [*self._lines, "return HOLD"])
        # The traced function will meet the same error, if it matters.
        exec(
            f"def check({roots}):\n try:\n{body} except Exception:\n  return OBSOLETE", self._names
        )
        for table in self._outside, self._kinds, self._memory, self._seen, self._counted:
            table.clear()
        return cast(Callable[..., Verdict], self._names.pop("check"))

    def is_outside(self, value: Any) -> bool:
        if isinstance(value, np.ndarray):
            return id(owner_of(value)) in self._memory
        return id(value) in self._outside

    def add_root(self, value: Any) -> None:
        """For what lasts anyway, such as a module, a class or a namespace."""
        if id(value) not in self._outside:
            self._note(0, _itself, value, value)

    def read(self, holder: Any, get: Getter, key: Any) -> Any:
        """`get(holder, key)`, which from now on is guarded if the holder is outside."""
        value = get(holder, key)
        if outside := self._outside.get(id(holder)):
            slot = outside[0], get, key
            reads_all = get is members or key == "__dict__"
            for counted in [*self._counted]:
                if counted == slot or (reads_all and counted[0] == slot[0]):
                    self._note(*counted, self._counted.pop(counted))
            if slot not in self._seen or not is_equal(value, self._seen[slot]):
                self._seen[slot] = value
                self._note(*slot, value)
        return value

    def count(self, holder: Any, get: Getter, key: Any) -> Any:
        """As `read`, for a counter. It is guarded only if something else reads it too."""
        value = get(holder, key)
        if outside := self._outside.get(id(holder)):
            self._counted.setdefault((outside[0], get, key), value)
        return value

    def is_counter(self, holder: Any, get: Getter, key: Any) -> bool:
        return (self._outside[id(holder)][0], get, key) in self._counted

    def contents(self, container: Any) -> list[Any]:
        """Read all of it."""
        self.read(container, length, None)
        if isinstance(container, list | tuple) and not is_plain(tuple(container)):
            return [self.read(container, item, at) for at in range(len(container))]
        found = self.read(container, members, None)
        if not is_plain(found):
            self.contents(found)
        keys = found if isinstance(container, dict) else ()
        return [*found, *(self.read(container, item, key) for key in keys)]

    def _note(self, holder: int, get: Getter, key: Any, value: Any) -> None:
        place, self._places = self._places, self._places + 1
        expected, test = (value, _SAME) if get is _itself else self._expectation(value)
        self._names |= {f"g{place}": get, f"k{place}": key, f"e{place}": expected}
        is_odd = value is MISSING or (get is item and self._kinds[holder] not in CONTAINERS)
        fetch = "{g}({h}, {k})" if is_odd or get not in _FETCHES else _FETCHES[get]
        verdict = "CHANGED" if test == _EQUAL and get is not _is_writable else "OBSOLETE"
        names = {letter: f"{letter}{place}" for letter in "gkev"} | {"h": f"v{holder}"}
        lines = f"{{v}} = {fetch}", f"if not ({test}): return {verdict}"
        self._lines += [line.format_map(names) for line in lines]
        self._admit(value, place)

    def _expectation(self, value: Any) -> tuple[Any, str]:
        if is_plain(value) or value is MISSING:
            return value, _EQUAL
        if isinstance(value, ModuleType | type | np.ufunc):
            return value, _SAME
        if id(value) in self._outside:
            return None, f"{{v}} is v{self._outside[id(value)][0]}"
        if not isinstance(value, (*CONTAINERS, CellType, MethodType)):
            with suppress(TypeError):
                return weakref.ref(value), _REFERENT
            if not is_instance(value):
                return value, _SAME
        # Whatever is read from it has a guard of its own.
        return weakref.ref(type(value)), _OF_TYPE

    def _admit(self, value: Any, place: int) -> None:
        if is_plain(value) or value is MISSING or id(value) in self._outside:
            return
        self._outside[id(value)], self._kinds[place] = (place, value), type(value)
        if isinstance(value, np.ndarray):
            if is_frozen(value):
                self.read(value, _is_writable, None)
            owner = owner_of(value)
            self._memory[id(owner)] = owner
        elif isinstance(value, tuple):
            self.read(value, length, None)


def is_equal(value: Any, expected: Any) -> bool:
    """For plain values. 1 equals 1.0, and 0.0 equals -0.0, yet each can give another result."""
    if value is expected or type(value) is not type(expected):
        return value is expected
    if type(value) is tuple:
        return len(value) == len(expected) and (
            all(map(is_, value, expected)) or all(map(is_equal, value, expected))
        )
    return is_plain(value) and repr(value) == repr(expected)
