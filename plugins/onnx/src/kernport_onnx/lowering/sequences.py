"""Sequences and optionals. What hangs on a length that only a run knows is done in the run."""

from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np

import kernport as kp
from kernport import Array
from kernport.arguments import as_axis
from kernport_graph import TensorList
from kernport_onnx.lowering.arrays import along, constant, scalar, stack
from kernport_onnx.lowering.control import Body
from kernport_onnx.lowering.registry import lowers, need_values
from kernport_onnx.nodes import Node
from kernport_onnx.values import as_data, is_numeric

Items: TypeAlias = list[Any] | TensorList


def _known(items: Items) -> list[Any]:
    if not isinstance(items, TensorList):
        return list(items)
    need_values()
    return items.items()


def _place(position: Any, items: list[Any], beyond: int = 0) -> int:
    if not -len(items) <= (position := int(scalar(position))) < len(items) + beyond:
        raise kp.OutOfRange(f"position {position} is outside a sequence of {len(items)}")
    return int(position + len(items) * (position < 0))


@lowers("SequenceEmpty", "SequenceConstruct", takes="anything")
def construct(*items: Any, dtype: int = 0) -> Items:
    return [*items]


@lowers("SequenceLength", takes="anything")
def length(items: Items) -> Array:
    return constant(len(_known(items)), np.int64)


@lowers("SequenceAt", static="position", takes="anything")
def item_at(items: Items, position: int) -> tuple[Any]:
    return (_known(items)[_place(position, _known(items))],)


@lowers("SequenceInsert", static="position", takes="anything")
def insert(items: Items, item: Any, position: int | None = None) -> Items:
    if isinstance(items, TensorList) and position is None and is_numeric(item.dtype):
        (items := items.copy()).append(as_data(item))
        return items
    items = _known(items)
    items.insert(len(items) if position is None else _place(position, items, beyond=1), item)
    return items


@lowers("SequenceErase", static="position", takes="anything")
def erase(items: Items, position: int = -1) -> Items:
    items = _known(items)
    del items[_place(-1 if position is None else position, items)]
    return items


@lowers("ConcatFromSequence", takes="anything")
def join(items: Items, *, axis: int, new_axis: int = 0) -> Array:
    if isinstance(items, TensorList):
        return items.stack(axis) if new_axis else items.concatenate(axis)
    if not all(is_numeric(item.dtype) for item in items):
        need_values()
        return np.stack(items, axis) if new_axis else np.concatenate(items, axis)
    return (stack if new_axis else kp.concat)(as_data(items), axis)


@lowers("SplitToSequence", static="split", takes="tensors")
def split_up(x: Array, split: Any = None, *, axis: int = 0, keepdims: int = 1) -> Items:
    total = x.shape[as_axis(axis, x.shape)]
    if split is None and not keepdims:
        return [along(x, axis, at) for at in range(total)]
    if isinstance(split, list):
        edges = [0, *accumulate(split)]
    else:
        edges = [*range(0, total, 1 if split is None else split), total]
    if edges[-1] != total or any(start > stop for start, stop in pairwise(edges)):
        raise kp.ShapeError(f"cannot split {total} into {split}")
    return [along(x, axis, slice(*ends)) for ends in pairwise(edges)]


@lowers("SequenceMap", takes="anything")
def map_items(first: Items, *others: Any, body: Body, node: Node) -> tuple[Items, ...]:
    count = len(_known(first))
    columns = (_known(x) if isinstance(x, list | TensorList) else [x] * count for x in others)
    results = [body(*row) for row in zip(_known(first), *columns, strict=True)]
    return tuple([each[at] for each in results] for at in range(len(node.outputs)))


@lowers("Optional", takes="anything")
def optional(element: Any = None, *, type: Any = None) -> tuple[Any]:
    return (element,)


@lowers("OptionalHasElement", takes="anything")
def has_element(element: Any = None) -> Array:
    return constant(element is not None, bool)


@lowers("OptionalGetElement", takes="anything")
def get_element(element: Any) -> tuple[Any]:
    if element is None:
        raise kp.InvalidArgument("the optional is empty")
    return (element,)
