"""Separates the arrays in nested tuples, lists and dicts from the structure round them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from kernport.views import View
from kernport_graph.sizes import Size, Values

_ARRAY = object()


class Packed(ABC):
    """A container that crosses the edge of a graph as one array."""

    @abstractmethod
    def pack(self) -> Any: ...

    @classmethod
    @abstractmethod
    def unpack(cls, array: Any) -> Self: ...


def flatten(tree: Any, arrays: list[Any]) -> Any:
    """Append the tree's arrays to a list, and return its structure with all its other values."""
    if isinstance(tree, _ARRAY_TYPES):
        arrays.append(tree)
        return _ARRAY
    if isinstance(tree, dict):
        return dict, (tuple(tree), flatten(list(tree.values()), arrays))
    if isinstance(tree, _SEQUENCE_TYPES):
        return type(tree), tuple([flatten(branch, arrays) for branch in tree])
    if Packed in type(tree).__bases__:
        arrays.append(tree.pack())
        return Packed, type(tree)
    # 1 equals 1.0, and 0.0 equals -0.0, yet each can give another result.
    return type(tree), (tree, repr(tree) if isinstance(tree, float) else None)


_ARRAY_TYPES, _SEQUENCE_TYPES = (np.ndarray, View), (tuple, list)


def rebuild(structure: Any, arrays: Iterator[Any], sizes: Values | None = None) -> Any:
    """The tree that `flatten` took apart, with other arrays in the places of its own."""
    if structure is _ARRAY:
        return next(arrays)
    kind, contents = structure
    if kind is dict:
        return dict(zip(contents[0], rebuild(contents[1], arrays, sizes), strict=True))
    if issubclass(kind, _SEQUENCE_TYPES):
        branches = [rebuild(branch, arrays, sizes) for branch in contents]
        return getattr(kind, "_make", kind)(branches)
    if kind is Packed:
        return contents.unpack(next(arrays))
    return sizes.of(contents[0]) if kind is Size and sizes is not None else contents[0]


def map_leaves(function: Any, tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(function, branch) for key, branch in tree.items()}
    if isinstance(tree, _SEQUENCE_TYPES):
        branches = [map_leaves(function, branch) for branch in tree]
        return getattr(type(tree), "_make", type(tree))(branches)
    return function(tree)
