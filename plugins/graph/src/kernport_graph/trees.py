"""Separates the arrays in nested tuples, lists and dicts from the structure round them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kernport.views import View

_ARRAY = object()


def flatten(tree: Any, arrays: list[Any]) -> Any:
    """Append the tree's arrays to a list, and return its structure with all its other values."""
    if isinstance(tree, np.ndarray | View):
        arrays.append(tree)
        return _ARRAY
    if isinstance(tree, dict):
        return dict, (tuple(tree), flatten(list(tree.values()), arrays))
    if isinstance(tree, tuple | list):
        return type(tree), tuple([flatten(branch, arrays) for branch in tree])
    # 1 equals 1.0, and 0.0 equals -0.0, yet each can give another result.
    return type(tree), (tree, repr(tree) if isinstance(tree, float) else None)


def rebuild(structure: Any, arrays: Iterator[Any]) -> Any:
    """The tree that `flatten` took apart, with other arrays in the places of its own."""
    if structure is _ARRAY:
        return next(arrays)
    kind, contents = structure
    if kind is dict:
        return dict(zip(contents[0], rebuild(contents[1], arrays), strict=True))
    if issubclass(kind, tuple | list):
        branches = [rebuild(branch, arrays) for branch in contents]
        return getattr(kind, "_make", kind)(branches)
    return contents[0]
