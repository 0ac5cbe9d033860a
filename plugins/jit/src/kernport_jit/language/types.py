"""The types of the kernel language: scalars, and vectors of any fixed number of lanes."""

from typing import Literal, NamedTuple

from kernport.dtypes import DType


class Type(NamedTuple):
    """`half` and `brain` exist in memory only: they load as float32, and are stored from it."""

    kind: Literal["int", "uint", "float", "half", "brain", "bool", "address"]
    bits: int
    lanes: int = 1

    def times(self, lanes: int) -> "Type":
        return self._replace(lanes=lanes)

    @property
    def size(self) -> int:
        """In bytes."""
        return self.bits * self.lanes // 8

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    def __repr__(self) -> str:
        return f"{self.kind}{self.bits}" + f"x{self.lanes}" * (self.lanes > 1)


i8, i16, i32, i64 = (Type("int", bits) for bits in (8, 16, 32, 64))
u8, u16, u32, u64 = (Type("uint", bits) for bits in (8, 16, 32, 64))
f16, bf16, f32, f64 = Type("half", 16), Type("brain", 16), Type("float", 32), Type("float", 64)
boolean, address = Type("bool", 1), Type("address", 64)

_BY_NAME = {"float16": f16, "bfloat16": bf16, "bool": u8} | {
    repr(each): each for each in (f32, f64, i8, i16, i32, i64, u8, u16, u32, u64)
}


def type_of(dtype: DType) -> Type:
    return _BY_NAME[dtype.name]
