"""A graph: kernport calls whose arrays are views of symbolic buffers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import kernport as kp
from kernport.dtypes import DType
from kernport.views import Shape, View, dense_strides


@dataclass(eq=False)
class Buffer:
    """Memory that has a size, and as yet no place."""

    nbytes: int


class Tensor(View):
    """What a traced function sees in place of an array: a shape and a dtype, but no values."""

    storage: Buffer

    @classmethod
    def new(cls, shape: Shape, dtype: DType) -> "Tensor":
        buffer = Buffer(math.prod(shape) * dtype.itemsize)
        return cls(buffer, shape, dtype, dense_strides(shape, dtype.itemsize), 0)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise kp.InvalidArgument(
            f"{self!r} has no values while it is traced; "
            "a jitted function can pass it only to kernport's operations"
        )

    __array__ = __bool__ = __float__ = __index__ = _refuse


@dataclass
class Graph:
    """Each call has an `out`. Arguments other than tensors are constants, held by reference."""

    inputs: list[Tensor]
    calls: list[kp.Call]
    outputs: list[Any]

    def written(self) -> set[Buffer]:
        return {call.out.storage for call in self.calls if isinstance(call.out, Tensor)}


def buffers(*values: Any) -> Iterator[Buffer]:
    return (value.storage for value in values if isinstance(value, Tensor))
