"""The table of operators that become kernport's own operations."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from kernport.dispatch import intercepted
from kernport_onnx.nodes import Node

Function = TypeVar("Function", bound=Callable[..., Any])

#: What its other inputs may be. One that takes tensors also gets text and narrow types, as NumPy
#: arrays. One that only makes views gets those, and symbolic sizes in arrays of objects. One that
#: takes anything gets each value as it is.
Takes: TypeAlias = Literal["numbers", "tensors", "views", "anything"]


class Declined(Exception):
    """A lowering leaves this form of its operator to the function body or the reference."""


class NeedsValues(Exception):
    """A lowering cannot be traced, and is to be called in each run with NumPy arrays."""


@dataclass(frozen=True)
class Lowering:
    """A function that takes a node's inputs in order, and its attributes by name.

    Where an attribute of an old opset has become an input, one parameter therefore serves both.
    A parameter named `node` gets the node. A node with an attribute that has no parameter is
    declined, so that a later opset's option is never ignored.
    """

    function: Callable[..., Any]
    parameters: frozenset[str]
    #: The places of the inputs that decide shapes or choose code. They arrive as Python values.
    static: frozenset[int]
    takes: Takes
    #: Raises for a node that cannot run, when the model is loaded.
    check: Callable[[Node], object]


LOWERINGS: dict[str, Lowering] = {}


def lowers(
    *operators: str,
    static: str = "",
    takes: Takes = "numbers",
    attributes: str = "",
    check: Callable[[Node], object] = lambda node: None,
) -> Callable[[Function], Function]:
    """`attributes` names those that the function takes as `**keywords`."""

    def register(function: Function) -> Function:
        names = [*inspect.signature(function).parameters, *attributes.split()]
        places = frozenset(map(names.index, static.split()))
        for operator in operators:
            LOWERINGS[operator] = Lowering(function, frozenset(names), places, takes, check)
        return function

    return register


def decline_if(condition: object) -> None:
    if condition:
        raise Declined


def need_values() -> None:
    """From here on, a lowering's tensors are NumPy arrays."""
    if intercepted():
        raise NeedsValues
