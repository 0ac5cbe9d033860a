"""Run-time values. Using one in a Python expression emits the instruction that computes it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeAlias, Union

from kernport_jit.language.context import lowering, target
from kernport_jit.language.types import Type, boolean, f32, i32, i64

Operand: TypeAlias = Union["Value", int, float]
Operator: TypeAlias = Callable[["Value", Operand], "Value"]


def _arithmetic(name: str, reflected: bool = False) -> Operator:
    def operator(self: "Value", other: Operand) -> "Value":
        a, b = unify(other, self) if reflected else unify(self, other)
        return Value(a.type, lowering().arithmetic(name, a.type, a.node, b.node))

    return operator


def _comparison(symbol: str) -> Operator:
    def operator(self: "Value", other: Operand) -> "Value":
        a, b = unify(self, other)
        node = lowering().compare(symbol, a.type, a.node, b.node)
        return Value(boolean.times(a.lanes), node)

    return operator


class Value:
    """A scalar or a vector. A scalar or a Python number beside a vector fills every lane.

    Integers wrap. `//` and `%` are for values that are not negative.
    """

    def __init__(self, type: Type, node: Any) -> None:
        self.type, self.node = type, node

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", True)
    __truediv__, __rtruediv__ = _arithmetic("div"), _arithmetic("div", True)
    __floordiv__, __mod__ = _arithmetic("floordiv"), _arithmetic("mod")
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("shr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return Value(self.type, lowering().negate(self.type, self.node))

    def __abs__(self) -> "Value":
        if self.type.kind != "float":
            return where(self < 0, -self, self)
        return Value(self.type, lowering().generic("fabs", self.type, [self.node]))

    def __invert__(self) -> "Value":
        return self ^ -1

    def __divmod__(self, other: Operand) -> "tuple[Value, Value]":
        return self // other, self % other

    def __bool__(self) -> NoReturn:
        raise TypeError("a kernel's value is unknown while it is built; use when() or where()")

    def __getitem__(self, lanes: int | slice) -> "Value":
        taken = range(self.lanes)[lanes]
        return self.shuffle([taken] if isinstance(taken, int) else taken)

    @property
    def lanes(self) -> int:
        return self.type.lanes

    def to(self, element: Type) -> "Value":
        """The same numbers in another type. A float must fit the integer that it is cut to."""
        wanted = element.times(self.lanes)
        return Value(wanted, lowering().convert(self.node, self.type, wanted))

    def view(self, element: Type) -> "Value":
        """The same bits as another type, in as many lanes as they fill."""
        wanted = element.times(self.type.bits * self.lanes // element.bits)
        return Value(wanted, lowering().reinterpret(self.node, wanted))

    def shuffle(self, lanes: Iterable[int], other: "Value | None" = None) -> "Value":
        """Pick lanes by number, from this value and then the other."""
        picks = list(lanes)
        second = self if other is None else other
        node = lowering().shuffle(self.type, self.node, second.node, picks)
        return Value(self.type.times(len(picks)), node)

    def repeat(self, times: int) -> "Value":
        """The whole value, several times over."""
        return self if times == 1 else self.shuffle([*range(self.lanes)] * times)


class Var:
    """A value that changes as the kernel runs, such as a sum. It lives in a register."""

    def __init__(self, initial: Operand) -> None:
        initial = as_value(initial)
        self._type = initial.type
        self._slot = lowering().reserve(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._type, lowering().load(self._slot, self._type))

    @value.setter
    def value(self, new: Operand) -> None:
        lowering().store(self._slot, as_value(new, self._type).node)


def constant(type: Type, numbers: float | Sequence[float]) -> Value:
    """One number in every lane, or one number for each."""
    return Value(type, lowering().constant(type, numbers))


def zeros(lanes: int, element: Type = f32) -> Value:
    return constant(element.times(lanes), 0)


def lane_numbers(lanes: int, element: Type = i32) -> Value:
    return constant(element.times(lanes), range(lanes))


def as_value(operand: Operand, type: Type | None = None) -> Value:
    """An operand as a value of a given type. Left to itself, a number is an i64 or an f32."""
    if not isinstance(operand, Value):
        return constant(type or (f32 if isinstance(operand, float) else i64), operand)
    if type is None or operand.type == type:
        return operand
    if operand.type != type.times(1):
        raise TypeError(f"expected {type}, not {operand.type}")
    return operand.repeat(type.lanes)


def unify(*operands: Operand) -> list[Value]:
    """The operands in one type, that of the widest value among them."""
    types = [operand.type for operand in operands if isinstance(operand, Value)]
    widest = max(types, key=lambda type: type.lanes, default=None)
    return [as_value(operand, widest) for operand in operands]


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    a, b = unify(if_true, if_false)
    wanted = a.type.times(max(a.lanes, condition.lanes))
    a, b = as_value(a, wanted), as_value(b, wanted)
    return Value(wanted, lowering().select(condition.node, a.node, b.node))


def pin(x: Value) -> Value:
    """The same vector, computed by this point and held in a register.

    Left to itself, LLVM finishes the sums of a tile one by one, and spills what they share.
    """
    constraint = target().vector_register
    return x if constraint is None else Value(x.type, lowering().pin(x.node, constraint))


def intrinsic(name: str, result: Type | None, *operands: Value) -> Value:
    """Call an LLVM intrinsic. LLVM aborts the process if the target's features lack it."""
    node = lowering().intrinsic(name, result, [operand.node for operand in operands])
    return Value(result or boolean, node)


def scalable_intrinsic(name: str, result: Type, *operands: Value) -> Value:
    """Call an intrinsic on scalable vectors, whose name lacks only the suffix for its result."""
    return Value(result, lowering().scalable_intrinsic(name, result, [x.node for x in operands]))


def call(function: Value, result: Type | None, *operands: Value) -> Value:
    """Call the C function at an address that is held in an integer."""
    node = lowering().call(function.node, result, [operand.node for operand in operands])
    return Value(result or boolean, node)
