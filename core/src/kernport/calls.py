"""One checked call of an operation: what dispatch routes, graphs trace and backends decline."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from kernport.devices import Array, device_of
from kernport.dtypes import DType
from kernport.views import Shape, View
from kernport.weights import Weights

#: The operations that write into `out` as it stands, whatever its strides.
IN_PLACE = frozenset({"copy", "scatter_rows"})

ARRAY_TYPES = (np.ndarray, View)


class Call(NamedTuple):
    """The arguments are the method's, in its order. The shape and dtype are the result's."""

    operation: str
    arguments: tuple[Any, ...]
    shape: Shape
    dtype: DType
    out: Array | None
    #: What a graph's author named it, for errors and profiles.
    label: str = ""

    @property
    def operands(self) -> list[Any]:
        """The arrays and weights among the arguments."""
        return [x for x in self.arguments if isinstance(x, (*ARRAY_TYPES, Weights))]

    def signature(self) -> Hashable:
        """All that the choice of a backend may depend on: everything but strides and contents."""
        arguments = map(_signature, self.arguments)
        return self.operation, self.shape, self.dtype, device_of(self.out), *arguments


def _signature(argument: Any) -> Hashable:
    if isinstance(argument, ARRAY_TYPES):
        return argument.shape, argument.dtype, device_of(argument)
    if isinstance(argument, Weights):
        return argument.shape, argument.format
    return argument  # type: ignore[no-any-return]
