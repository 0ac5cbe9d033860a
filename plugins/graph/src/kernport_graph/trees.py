"""Separates the arrays in nested containers from the structure round them."""

import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import fields
from typing import Any, Self

import numpy as np

from kernport.views import View
from kernport_graph.capture.kinds import Unreplayable
from kernport_graph.sizes import Size, Values

_ARRAY, _RECORD, _WEAK = object(), object(), object()
_ARRAY_TYPES, _MAPPING_TYPES = (np.ndarray, View), (dict, OrderedDict)
_INEXACT_TYPES = float, complex, np.inexact
_EXACT_TYPES = frozenset({type(None), bool, int, str, Size})


class Packed(ABC):
    """A container that crosses the edge of a graph as one array."""

    @abstractmethod
    def pack(self) -> Any: ...

    @classmethod
    @abstractmethod
    def unpack(cls, array: Any) -> Self: ...


def flatten(tree: Any, arrays: list[Any], objects: list[Any] | None = None) -> Any:
    """Append the tree's arrays to a list, and return its structure with all its other values.

    With a list for `objects`, the leaves that may have state go there, and the structure keeps
    none alive that is compared by identity.
    """
    if isinstance(tree, _ARRAY_TYPES):
        arrays.append(tree)
        return _ARRAY
    kind = type(tree)
    if kind is tuple or _is_sequence(kind):
        return kind, tuple([flatten(branch, arrays, objects) for branch in tree])
    if kind in _MAPPING_TYPES:
        if not tree:  # As a call's keywords mostly are.
            return kind, ()
        return kind, (flatten([*tree], [], objects), flatten([*tree.values()], arrays, objects))
    if kind in _EXACT_TYPES:
        return kind, (tree,)
    if isinstance(tree, _INEXACT_TYPES):
        return kind, (tree, repr(tree))  # 0.0 equals -0.0, yet each can give another result.
    if Packed in kind.__bases__:
        arrays.append(tree.pack())
        return Packed, kind
    if _is_record(tree):
        return _RECORD, (kind, flatten(_attributes(tree), arrays, objects))
    if objects is not None:
        if isinstance(tree, dict | list | tuple):
            raise Unreplayable(f"it is given a {kind.__name__}")
        objects.append(tree)
        if is_held_weakly(tree):
            return _WEAK, weakref.ref(tree)
    return kind, (tree,)


def rebuild(structure: Any, arrays: Iterator[Any], sizes: Values | None = None) -> Any:
    """The tree that `flatten` took apart, with other arrays in the places of its own."""
    if structure is _ARRAY:
        return next(arrays)
    kind, contents = structure
    if kind is _RECORD:
        return _record(contents[0], rebuild(contents[1], arrays, sizes))
    if kind is _WEAK:
        return contents()
    if kind is Packed:
        return contents.unpack(next(arrays))
    if _is_sequence(kind):
        return _sequence(kind, [rebuild(branch, arrays, sizes) for branch in contents])
    if kind in _MAPPING_TYPES:
        return kind(zip(*(rebuild(part, arrays, sizes) for part in contents), strict=True))
    return sizes.of(contents[0]) if kind is Size and sizes is not None else contents[0]


def map_leaves(function: Any, tree: Any) -> Any:
    if type(tree) in _MAPPING_TYPES:
        return type(tree)((key, map_leaves(function, branch)) for key, branch in tree.items())
    if _is_sequence(type(tree)):
        return _sequence(type(tree), [map_leaves(function, branch) for branch in tree])
    if _is_record(tree):
        return _record(type(tree), map_leaves(function, _attributes(tree)))
    return function(tree)


def is_held_weakly(value: Any) -> bool:
    """An equal object may take any other's place once it is gone."""
    kind: Any = type(value)
    return kind.__eq__ is object.__eq__ and kind.__weakrefoffset__ != 0


def _sequence(kind: Any, branches: list[Any]) -> Any:
    return getattr(kind, "_make", kind)(branches)


def _is_sequence(kind: type) -> bool:
    """Of the subclasses, only a named tuple can be made anew from its items."""
    return kind is tuple or kind is list or (issubclass(kind, tuple) and hasattr(kind, "_make"))


def _is_record(tree: Any) -> bool:
    """A dataclass that cannot be a key, as one of arrays cannot."""
    if not hasattr(type(tree), "__dataclass_fields__") or isinstance(tree, View):
        return False
    try:
        hash(tree)
    except TypeError:
        return True
    return False


def _attributes(record: Any) -> dict[str, Any]:
    named = {each.name: getattr(record, each.name) for each in fields(record)}
    return named | getattr(record, "__dict__", {})


def _record(kind: Any, attributes: dict[str, Any]) -> Any:
    """Not by its constructor, which would run `__post_init__` a second time."""
    record = object.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(record, name, value)
    return record
