"""A function's instructions, each with the depth of the stack that it meets."""

import dis
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

_CONSTANTS = "LOAD_CONST", "LOAD_SMALL_INT"
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_NO_FALL_THROUGH = "RETURN_VALUE", "RETURN_CONST", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACK"


class Instruction(NamedTuple):
    name: str
    argument: Any
    #: Such as "+=" for a binary operation.
    symbol: str
    depth: int
    #: The change of depth if it does not jump.
    effect: int
    #: Whether the value that it loads only has a constant added to it, as in `calls += 1`.
    counts: bool
    #: Whether only an exception leads to it.
    is_handler: bool


@lru_cache(1024)
def instructions_of(code: CodeType) -> dict[int, Instruction]:
    """By offset. One with a long argument stands at its first prefix, where it is reported."""
    bytecode = dis.Bytecode(code)
    listing = [*bytecode]
    usual = _depths(listing, [(0, 0)])
    handlers = getattr(bytecode, "exception_entries", ())
    depths = _depths(listing, [(x.target, x.depth + x.lasti + 1) for x in handlers]) | usual
    real = [each for each in listing if each.opname != "EXTENDED_ARG"]
    starts = [
        each.offset
        for each, before in zip(listing, [None, *listing], strict=False)
        if before is None or before.opname != "EXTENDED_ARG"
    ]
    return {
        start: Instruction(
            each.opname,
            code.co_consts[each.arg or 0] if each.opname == "KW_NAMES" else each.argval,
            each.argrepr,
            depths[start],
            _effect(each, jump=False),
            _counts(real[at + 1 : at + 3]),
            start not in usual,
        )
        for at, (start, each) in enumerate(zip(starts, real, strict=True))
        if start in depths
    }


def assigns(code: CodeType, in_handlers: bool) -> bool:
    """Whether it may assign to anything but its own variables."""
    return any(
        each.name.startswith("STORE_") and "FAST" not in each.name
        for each in instructions_of(code).values()
        if each.is_handler or not in_handlers
    )


def _depths(listing: list[dis.Instruction], pending: list[tuple[int, int]]) -> dict[int, int]:
    """By offset, for all that can be reached from some offsets at given depths."""
    places = {each.offset: at for at, each in enumerate(listing)}
    depths: dict[int, int] = {}
    while pending:
        start, depth = pending.pop()
        for at in range(places[start], len(listing)):
            if (each := listing[at]).offset in depths:
                break
            depths[each.offset] = depth
            if each.opcode in _JUMPS:
                pending.append((each.argval, depth + _effect(each, jump=True)))
            if each.opname.startswith(_NO_FALL_THROUGH):
                break
            depth += _effect(each, jump=False)
    return depths


def _effect(instruction: dis.Instruction, jump: bool) -> int:
    match instruction.opname:
        case "PRECALL":  # Python 3.11 books a call's arguments here, but `CALL` pops them.
            return 0
        case "CALL":
            return -1 - int(instruction.argval)
        case "RETURN_GENERATOR":
            return 1
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def _counts(following: list[dis.Instruction]) -> bool:
    match following:
        case [step, operation] if step.opname in _CONSTANTS:
            return operation.opname == "BINARY_OP" and operation.argrepr == "+="
    return False
