"""Turns the language's primitives into LLVM IR."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from kernport_jit.isa import Isa
from kernport_jit.language import Pointer, Value
from kernport_jit.language.context import building
from kernport_jit.language.types import Type, address, boolean, i32, i64, u8

Node: TypeAlias = Any

#: Every compiled function takes the address of some words and two integers, and returns a status.
Body: TypeAlias = Callable[[Pointer, Value, Value], None]

_INTEGER = {"add": "add", "sub": "sub", "mul": "mul", "floordiv": "udiv", "mod": "urem"}
_INTEGER |= {"and": "and_", "or": "or_", "xor": "xor", "shl": "shl", "shr": "lshr"}
_FLOAT = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}


def lower(name: str, body: Body, isa: Isa) -> ir.Module:
    """A module with one function, which does what running `body` emits."""
    lowering = Lowering(name, isa)
    token = building.set(lowering)
    try:
        words, first, second = lowering.function.args
        body(Pointer(i64, words), Value(i64, first), Value(i64, second))
    finally:
        building.reset(token)
    return lowering.close()


def ir_type(type: Type | None) -> ir.Type:
    if type is None:
        return ir.VoidType()
    floating = ir.DoubleType if type.bits == 64 else ir.FloatType
    special = {"float": floating, "half": ir.HalfType, "address": ir.PointerType}
    element = special[type.kind]() if type.kind in special else ir.IntType(type.bits)
    return element if type.lanes == 1 else ir.VectorType(element, type.lanes)


class _Scalable(ir.VectorType):  # type: ignore[misc]
    """`count` elements for each unit of vscale. llvmlite has no such type of its own."""

    def _to_string(self) -> str:
        return f"<vscale x {self.count} x {self.element}>"

    def wrap_constant_value(self, value: object) -> object:
        return value  # Not one for each element, whose number is unknown.


class Lowering:
    """Builds one function."""

    def __init__(self, name: str, isa: Isa) -> None:
        self.isa = isa
        signature = ir.FunctionType(ir_type(i64), [ir_type(each) for each in (address, i64, i64)])
        self.function = ir.Function(ir.Module(), signature, name)
        self.function.attributes.add("nounwind")
        self._vscale = isa.vscale
        if self._vscale:  # `add` would refuse an attribute that llvmlite does not know.
            self.function.attributes.update([f"vscale_range({self._vscale},{self._vscale})"])
        self._entry = ir.IRBuilder(self.function.append_basic_block())
        self._start = self.function.append_basic_block()
        self.builder = ir.IRBuilder(self._start)

    def close(self) -> ir.Module:
        self._entry.branch(self._start)
        self.builder.ret(self.constant(i64, 0))
        return self.function.module

    # Values

    def constant(self, type: Type, numbers: float | Sequence[float]) -> Node:
        each = list(numbers) if isinstance(numbers, Sequence) else [numbers] * type.lanes
        if type.kind == "float":
            with np.errstate(over="ignore"):
                each = np.array(each, f"f{type.bits // 8}").tolist()
        elif not all(isinstance(number, int) for number in each):
            raise TypeError(f"{numbers} is no value of {type}")
        return ir.Constant(ir_type(type), each if type.lanes > 1 else each[0])

    def arithmetic(self, name: str, type: Type, a: Node, b: Node) -> Node:
        instructions = _FLOAT if type.kind == "float" else _INTEGER
        if name not in instructions:
            raise TypeError(f"{type} has no {name}")
        signed_shift = name == "shr" and type.kind == "int"
        return getattr(self.builder, "ashr" if signed_shift else instructions[name])(a, b)

    def negate(self, type: Type, x: Node) -> Node:
        if type.kind == "float":
            return self.builder.fneg(x)
        return self.builder.sub(self.constant(type, 0), x)

    def compare(self, symbol: str, type: Type, a: Node, b: Node) -> Node:
        if type.kind == "float":
            method = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        else:
            method = "icmp_signed" if type.kind == "int" else "icmp_unsigned"
        return getattr(self.builder, method)(symbol, a, b)

    def select(self, condition: Node, a: Node, b: Node) -> Node:
        return self.builder.select(condition, a, b)

    def convert(self, x: Node, old: Type, new: Type) -> Node:
        from_float, to_float = (type.kind in ("float", "half") for type in (old, new))
        if ir_type(old) == ir_type(new):
            return x
        if new.kind == "half" and (halves := _halves_combined_by(x)):
            return getattr(self.builder, x.opname)(*halves)
        if "address" in (old.kind, new.kind):
            method = "ptrtoint" if old.kind == "address" else "inttoptr"
        elif from_float and to_float:
            method = "fpext" if new.bits > old.bits else "fptrunc"
        elif from_float:
            method = "fptosi" if new.kind == "int" else "fptoui"
        elif to_float:
            method = "sitofp" if old.kind == "int" else "uitofp"
        else:
            method = "trunc" if new.bits < old.bits else "sext" if old.kind == "int" else "zext"
        return getattr(self.builder, method)(x, ir_type(new))

    def reinterpret(self, x: Node, type: Type) -> Node:
        return self.builder.bitcast(x, ir_type(type))

    def shuffle(self, type: Type, a: Node, b: Node, picks: list[int]) -> Node:
        if type.lanes == 1:
            empty = ir.Constant(ir.VectorType(ir_type(type), 1), ir.Undefined)
            a, b = (self.builder.insert_element(empty, x, self.constant(i32, 0)) for x in (a, b))
        if len(picks) == 1:
            side, lane = divmod(picks[0], type.lanes)
            return self.builder.extract_element((a, b)[side], self.constant(i32, lane))
        return self.builder.shuffle_vector(a, b, self.constant(i32.times(len(picks)), picks))

    def pin(self, x: Node, constraint: str) -> Node:
        held = self._scalable(x) if self._vscale else x
        signature = ir.FunctionType(held.type, [held.type])
        held = self.builder.asm(signature, "", f"={constraint},0", [held], side_effect=True)
        return self._fixed(held, x.type) if self._vscale else held

    def barrier(self) -> None:
        self.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def _scalable(self, x: Node) -> Node:
        """A register that begins with a vector. The conversion costs no instruction."""
        register = _Scalable(x.type.element, self._lanes_per_vscale(x.type))
        name = f"llvm.vector.insert.{_suffix(register)}.{_suffix(x.type)}"
        empty = ir.Constant(register, ir.Undefined)
        return self.intrinsic(name, register, [empty, x, self.constant(i64, 0)])

    def _fixed(self, register: Node, type: ir.Type) -> Node:
        name = f"llvm.vector.extract.{_suffix(type)}.{_suffix(register.type)}"
        return self.intrinsic(name, type, [register, self.constant(i64, 0)])

    def _lanes_per_vscale(self, vector: ir.VectorType) -> int:
        assert self._vscale, f"{self.isa.name} has no scalable registers"
        bits = int(vector.element.intrinsic_name[1:])
        return self.isa.lanes * 32 // (bits * self._vscale)

    # Calls

    def intrinsic(self, name: str, result: Type | ir.Type | None, operands: list[Node]) -> Node:
        module = self.function.module
        returned = result if isinstance(result, ir.Type) else ir_type(result)
        signature = ir.FunctionType(returned, [operand.type for operand in operands])
        callee = module.globals.get(name) or ir.Function(module, signature, name)
        return self.builder.call(callee, operands)

    def sum_lanes(self, type: Type, x: Node) -> Node:
        name, element = f"llvm.vector.reduce.fadd.{_suffix(x.type)}", type.times(1)
        call = self.intrinsic(name, element, [self.constant(element, -0.0), x])
        call.fastmath.add("reassoc")
        return call

    def any_lane(self, mask: Node) -> Node:
        return self.intrinsic(f"llvm.vector.reduce.or.{_suffix(mask.type)}", boolean, [mask])

    def scalable_intrinsic(self, name: str, result: Type, operands: list[Node]) -> Node:
        fixed = ir_type(result)
        register = _Scalable(fixed.element, self._lanes_per_vscale(fixed))
        operands = [self._scalable(x) if isinstance(x.type, ir.VectorType) else x for x in operands]
        return self._fixed(self.intrinsic(f"{name}.{_suffix(register)}", register, operands), fixed)

    def generic(self, name: str, type: Type, operands: list[Node]) -> Node:
        """An intrinsic that LLVM offers for every target and width."""
        return self.intrinsic(f"llvm.{name}.{_suffix(ir_type(type))}", type, operands)

    def call(self, location: Node, result: Type | None, operands: list[Node]) -> Node:
        signature = ir.FunctionType(ir_type(result), [operand.type for operand in operands])
        return self.builder.call(self.builder.inttoptr(location, signature.as_pointer()), operands)

    # Memory

    def reserve(self, type: Type, count: int | None = None) -> Node:
        slot = self._entry.alloca(ir_type(type), count)
        slot.type, slot.align = ir_type(address), 64
        return slot

    def offset(self, pointer: Node, nbytes: Node) -> Node:
        return self.builder.gep(pointer, [nbytes], source_etype=ir_type(u8))

    def load(self, where: Node, type: Type, mask: Node | None = None) -> Node:
        """From one address, or from a vector of them."""
        scattered = isinstance(where.type, ir.VectorType)
        if mask is None and not scattered:
            return self.builder.load(where, typ=ir_type(type), align=_alignment(ir_type(type)))
        name = _masked("gather" if scattered else "load", ir_type(type), where.type)
        operands = [where, self._mask(mask, type.lanes), self.constant(type, 0)]
        return _aligned(self.intrinsic(name, type, operands), 0, ir_type(type))

    def store(self, where: Node, x: Node, mask: Node | None = None) -> None:
        scattered = isinstance(where.type, ir.VectorType)
        if mask is None and not scattered:
            self.builder.store(x, where, align=_alignment(x.type))
        else:
            name = _masked("scatter" if scattered else "store", x.type, where.type)
            operands = [x, where, self._mask(mask, x.type.count)]
            _aligned(self.intrinsic(name, None, operands), 1, x.type)

    def load_atomic(self, pointer: Node, type: Type) -> Node:
        return self.builder.load_atomic(pointer, "seq_cst", type.size, typ=ir_type(type))

    def update_atomic(self, name: str, pointer: Node, operand: Node) -> Node:
        return self.builder.atomic_rmw(name, pointer, operand, "seq_cst")

    def compare_exchange(self, pointer: Node, old: Node, new: Node) -> Node:
        return self.builder.extract_value(self.builder.cmpxchg(pointer, old, new, "seq_cst"), 0)

    def _mask(self, mask: Node | None, lanes: int) -> Node:
        return self.constant(Type("bool", 1, lanes), 1) if mask is None else mask

    # Control flow

    @contextmanager
    def on_entry(self) -> Iterator[None]:
        """Emit into the function's first block, which runs once and before all else."""
        current, self.builder = self.builder, self._entry
        yield
        self.builder = current

    @contextmanager
    def when(self, condition: Node, rare: bool = False) -> Iterator[None]:
        then, after = self.function.append_basic_block(), self.function.append_basic_block()
        branch = self.builder.cbranch(condition, then, after)
        if rare:  # LLVM then lays the block out of line, and keeps its spills there too.
            branch.set_weights([1, 1000])
        self.builder.position_at_end(then)
        yield
        self.builder.branch(after)
        self.builder.position_at_end(after)

    @contextmanager
    def repeating(self, condition: Callable[[], Node]) -> Iterator[None]:
        body, after = self.function.append_basic_block(), self.function.append_basic_block()
        self.builder.cbranch(condition(), body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.cbranch(condition(), body, after)
        self.builder.position_at_end(after)

    def finish(self, status: Node) -> None:
        self.builder.ret(status)
        self.builder.position_at_end(self.function.append_basic_block("unreachable"))


def _halves_combined_by(x: Node) -> list[Node] | None:
    """The operands, if a float32 comes from one operation on two widened halves.

    float32 has over twice their digits, so rounding it gives just what half arithmetic does.
    """
    if getattr(x, "opname", None) not in _FLOAT.values():
        return None
    if any(getattr(operand, "opname", None) != "fpext" for operand in x.operands):
        return None
    narrow = [operand.operands[0] for operand in x.operands]
    return narrow if all(_suffix(each.type).endswith("f16") for each in narrow) else None


def _alignment(type: ir.Type) -> int:
    """That of one element. Told any less, a strict target would move the bytes one by one."""
    return max(1, int(getattr(type, "element", type).intrinsic_name[1:]) // 8)


def _aligned(call: Node, operand: int, type: ir.Type) -> Node:
    attributes = call.arg_attributes[operand] = ir.values.ArgumentAttributes()
    attributes.align = _alignment(type)
    return call


def _suffix(type: ir.Type) -> str:
    if isinstance(type, ir.VectorType):
        return "nx" * isinstance(type, _Scalable) + f"v{type.count}{type.element.intrinsic_name}"
    return str(type.intrinsic_name)


def _masked(action: str, values: ir.Type, where: ir.Type) -> str:
    return f"llvm.masked.{action}.{_suffix(values)}.{_suffix(where)}"
