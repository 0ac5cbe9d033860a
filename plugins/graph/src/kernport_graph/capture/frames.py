"""Mirrors the instructions of the user's code as they run, on a shadow of each frame's stack."""

import gc
import sys
from ast import literal_eval
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.util import resolve_name
from types import CodeType, FrameType, FunctionType
from typing import Any, cast

from kernport.errors import KernportError
from kernport.views import View
from kernport_graph.capture import guards, kinds
from kernport_graph.capture.bytecode import Instruction, assigns, instructions_of
from kernport_graph.capture.calls import call
from kernport_graph.capture.guards import MISSING
from kernport_graph.capture.kinds import Author, Unknown, Unreplayable
from kernport_graph.capture.reads import FOLLOWED, Later, Reads, is_in_body
from kernport_graph.tracing import current_tracer

#: What the interpreter puts beside a function that is no method.
_NULL = object()
#: Stands for a function that the traced code has just defined.
_NEW_FUNCTION = object()

#: These look into no operand. Names are matched by their beginnings, here and below.
_IDLE = (
    *("NOP", "RESUME", "PRECALL", "NOT_TAKEN", "JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_"),
    *("DELETE_FAST", "POP_TOP", "POP_ITER", "END_", "MAKE_CELL", "COPY_FREE_VARS"),
    *("YIELD_VALUE", "SEND", "RAISE_", "RERAISE", "PUSH_EXC_INFO", "POP_EXCEPT", "CHECK_E"),
    *("WITH_EXCEPT_START", "LOAD_CLOSURE", "LOAD_ASSERTION_ERROR"),
)
_EXTENDING = "LIST_APPEND", "LIST_EXTEND", "SET_ADD", "SET_UPDATE", "MAP_ADD", "DICT_"
_ITERATING = "GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_", "LIST_TO_TUPLE", "CALL_INTRINSIC_1"
_TESTING = "POP_JUMP", "JUMP_IF", "TO_BOOL", "UNARY_NOT"
#: Where the subject of a pattern lies on the stack.
_SUBJECTS = {
    "MATCH_CLASS": -3,
    "MATCH_KEYS": -2,
    "MATCH_MAPPING": -1,
    "MATCH_SEQUENCE": -1,
    "GET_LEN": -1,
}


def follow(
    reads: Reads, function: Any, arguments: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """`function(*arguments, **options)`, with all that it reads noted."""
    watcher = _Watcher(reads)
    outcome = call(reads, function, [*arguments], options)
    callee = reads.unwrapped(function, [], {})[0]
    if kinds.author_of(kinds.module_of(callee)) is Author.KERNPORT:
        result = function(*arguments, **options)
    else:
        result = watcher.run(function, arguments, options)
    if isinstance(outcome, Later):
        outcome.result([])
    return result


class _Watcher:
    """The function that `sys.settrace` calls for each new frame."""

    def __init__(self, reads: Reads) -> None:
        self.reads = reads
        self.defined: set[CodeType] = set()
        self.fault: BaseException | None = None

    def run(self, function: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
        previous, collects = sys.gettrace(), gc.isenabled()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 needs to see this first.
        try:
            gc.disable()  # Finalizers would pass for a part of the function.
            sys.settrace(self)
            result = function(*arguments, **options)
            was_seen = sys.gettrace() is self
        finally:
            sys.settrace(previous)
            if collects:
                gc.enable()
        if not was_seen:  # A debugger has taken over, or the code has caught even this.
            raise self.fault or Unreplayable("it was not watched to its end")
        return result

    def __call__(self, frame: FrameType, event: str, _: Any) -> Any:
        module, caller = frame.f_globals.get("__name__"), _shadow_of(frame.f_back)
        if kinds.author_of(module) is not Author.USER:
            if caller is None:
                return None
            if module == "random":  # As for a generator that is given no seed.
                raise Unreplayable("it draws random numbers")
            frame.f_trace_lines = False
            return caller.receive
        # A host function runs with no tracer, and each run calls it anew.
        if current_tracer() is None or not _is_part_of_the_function(frame):
            return None
        frame.f_trace = _shadow_of(frame) or _Shadow(self, frame)
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return frame.f_trace

    def cells(self, frame: FrameType, name: str) -> list[Any]:
        """The cells from outside that a variable may be. A frame does not name its function."""
        code, reads = frame.f_code, self.reads
        if name not in code.co_freevars or name == "__class__":
            return []
        value = frame.f_locals.get(name, MISSING)

        def has_it(function: Any) -> bool:
            return guards.attribute(guards.cell(function, name), "cell_contents") is value

        if code not in reads.functions and code not in self.defined:  # As for an operator's method.
            for function in gc.get_referrers(code):
                if type(function) is FunctionType and has_it(function):
                    reads.guards.add_root(function)
                    reads.meet(function)
        functions = filter(has_it, reads.closures.get(name, ()))
        return [reads.guards.read(function, guards.cell, name) for function in functions]


class _Shadow:
    """The function that `sys.settrace` calls for each instruction of one frame."""

    def __init__(self, watcher: _Watcher, frame: FrameType) -> None:
        self._watcher, self._reads = watcher, watcher.reads
        self._instructions = instructions_of(frame.f_code)
        self._stack: list[Any] = []
        self._keywords: tuple[str, ...] = ()
        #: The last instruction's unsettled results, and what has been returned to it.
        self._pending: tuple[Later, int] | None = None
        self._returned: list[Any] = []
        self._has_misused = False
        _check_cleanup(frame.f_code, in_handlers=True)
        self._reads.guards.add_root(frame.f_globals)
        self._read_defaults(frame)
        if frame.f_code.co_varnames[:1] == (".0",):  # A generator expression may have begun unseen.
            self._push(self._reads.arrange([frame.f_locals[".0"]]), 2)

    def __call__(self, frame: FrameType, event: str, value: Any) -> Any:
        try:
            if event == "opcode" and (instruction := self._instructions.get(frame.f_lasti)):
                self._settle()
                if self._has_misused and (
                    not instruction.is_handler or "RETURN" in instruction.name
                ):
                    raise Unreplayable("it handles an error that only a trace may have")
                missing = instruction.depth - len(self._stack)
                self._stack[instruction.depth :] = [Unknown()] * missing
                self._step(frame, instruction)
            elif event == "return" and (caller := _nearest_shadow(frame.f_back)):
                caller._returned.append(value)
            elif event == "exception":
                error = value[1]
                is_lacking = isinstance(error, AttributeError) and isinstance(error.obj, View)
                self._has_misused |= is_lacking or isinstance(error, KernportError)
        except Unreplayable as fault:
            self._watcher.fault = fault
            raise
        return self

    def receive(self, _: FrameType, event: str, value: Any) -> Any:
        """Traces a library's function that this frame calls, only to see its result."""
        if event == "return":
            self._returned.append(value)
        return self.receive

    def _settle(self) -> None:
        pending, returned, self._pending, self._returned = self._pending, self._returned, None, []
        if pending:
            self._push(pending[0].result(returned), pending[1])

    def _push(self, value: Any, count: int = 1) -> None:
        """An instruction with several results leaves `_NULL` and a value, or unknown items."""
        if isinstance(value, Later):
            self._pending = value, count
        elif count:
            self._stack += [*[value if type(value) is Unknown else _NULL] * (count - 1), value]

    def _pop(self, count: int) -> list[Any]:
        split = len(self._stack) - count
        popped, self._stack[split:] = self._stack[split:], []
        return popped

    def _step(self, frame: FrameType, instruction: Instruction) -> None:
        name, argument, symbol, _, effect, *_ = instruction
        reads, stack = self._reads, self._stack
        if "LOAD_FAST" in name or "STORE_FAST" in name:
            self._access_locals(frame, instruction)
        elif name.startswith(_IDLE) or name.endswith("NONE"):
            pass
        elif name in ("BEFORE_WITH", "LOAD_SPECIAL"):
            if kinds.is_followed(leave := getattr(type(stack.pop()), "__exit__", None)):
                _check_cleanup(cast(FunctionType, leave).__code__, in_handlers=False)
        elif name.startswith(("LOAD_", "IMPORT_")):
            self._load(frame, instruction)
        elif name.startswith(("STORE_", "DELETE_")):
            self._store(frame, instruction)
        elif name in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"):
            self._push(self._call(frame, name, self._pop(1 - effect)))
        elif name == "KW_NAMES":
            self._keywords = argument
        elif name == "PUSH_NULL":
            stack.append(_NULL)
        elif name == "COPY":
            stack.append(stack[-argument])
        elif name == "SWAP":
            stack[-1], stack[-argument] = stack[-argument], stack[-1]
        elif name in ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"):
            self._watcher.defined.update(x for x in self._pop(1 - effect) if type(x) is CodeType)
            stack.append(_NEW_FUNCTION)
        elif name in ("BINARY_SUBSCR", "BINARY_SLICE") or symbol == "[]":
            holder, *key = self._pop(1 - effect)
            self._push(reads.item(holder, _key(key), instruction.counts))
        elif name.startswith("BUILD_") and name != "BUILD_STRING":
            self._push(_built(name, self._pop(1 - effect)))
        elif name.startswith(_EXTENDING):
            added = self._pop(-effect)
            if not name.endswith(("APPEND", "ADD")):
                reads.arrange(added)
            stack[-argument] = Unknown((stack[-argument], *added))
        elif name.startswith(_ITERATING) and "POSITIVE" not in symbol:
            self._push(reads.arrange(self._pop(1)), 1 + effect)
        elif name == "FOR_ITER":
            self._push(Unknown((*stack[-2:],)))
        elif name.startswith(_TESTING):
            reads.test(stack[-1] if "JUMP" in name else stack.pop())
        elif name == "CONTAINS_OP":
            if isinstance(later := reads.contains(*self._pop(2)), Later):
                self._push(later)
        elif name == "IS_OP":
            reads.compare_identity(*self._pop(2))
        elif name in _SUBJECTS:
            reads.match(stack[_SUBJECTS[name]])
        else:
            self._push(reads.operate(symbol or name, self._pop(max(1 - effect, 0))))

    def _access_locals(self, frame: FrameType, instruction: Instruction) -> None:
        """It may store two variables, load two, or do one of each. They are read afterwards."""
        names = instruction.argument
        names = names if type(names) is tuple else (names,)
        stored = self._pop(instruction.name.count("STORE"))[::-1]

        def finish(_: list[Any]) -> None:
            variables = frame.f_locals
            for name, value in zip(names, stored, strict=False):
                if type(value) is Unknown:
                    self._reads.bind(value, variables.get(name))
            self._stack += [variables.get(name, Unknown()) for name in names[len(stored) :]]

        self._pending = Later(finish), 0

    def _load(self, frame: FrameType, instruction: Instruction) -> None:
        name, argument, _, _, effect, counts, _ = instruction
        reads = self._reads
        match name:
            case "LOAD_CONST" | "LOAD_SMALL_INT":
                self._push(argument)
            case "LOAD_COMMON_CONSTANT":
                with suppress(SyntaxError, ValueError):
                    self._push(literal_eval(instruction.symbol))
            case "LOAD_GLOBAL":
                value = reads.load(frame.f_globals, guards.item, argument, counts)
                value = frame.f_builtins.get(argument) if value is MISSING else value
                self._push(value, effect)
            case "LOAD_DEREF":
                for cell in self._watcher.cells(frame, argument):
                    reads.load(cell, guards.attribute, "cell_contents", counts)
                self._push(frame.f_locals.get(argument, Unknown()))
            case "LOAD_ATTR" | "LOAD_METHOD":
                self._push(reads.attribute(self._stack.pop(), argument, counts), 1 + effect)
            case "LOAD_SUPER_ATTR":
                function, *arguments = self._pop(3)
                parent = call(reads, function, arguments, {})
                self._push(reads.attribute(parent, argument), 3 + effect)
            case "IMPORT_NAME":
                level, names = self._pop(2)
                full = resolve_name("." * level + argument, frame.f_globals.get("__package__"))
                wanted = full if names else full.partition(".")[0]
                self._push(Later(lambda _: sys.modules.get(wanted, Unknown())))
            case "IMPORT_FROM":
                self._push(reads.attribute(self._stack[-1], argument))
            case "LOAD_BUILD_CLASS":
                raise Unreplayable("it defines a class")
            case _:
                raise Unreplayable(f"its instruction {name} cannot be followed")

    def _store(self, frame: FrameType, instruction: Instruction) -> None:
        verb, _, kind = instruction.name.partition("_")
        reads, argument = self._reads, instruction.argument
        operands = self._pop(-instruction.effect)
        value = operands.pop(0) if verb == "STORE" else Unknown()
        match kind:
            case "GLOBAL":
                reads.store(frame.f_globals, guards.item, argument, value)
            case "DEREF":
                if argument in frame.f_code.co_freevars and is_in_body():
                    raise Unreplayable(f"it assigns to {argument!r} in a branch or a loop")
                for cell in self._watcher.cells(frame, argument):
                    reads.store(cell, guards.attribute, "cell_contents", value)
            case "ATTR":
                reads.store(operands[0], guards.attribute, argument, value)
            case "SUBSCR" | "SLICE":
                self._push(reads.store_item(operands[0], _key(operands[1:]), value), 0)
            case _:
                reads.use([value, *operands])

    def _call(self, frame: FrameType, name: str, operands: list[Any]) -> Any:
        keywords, self._keywords = operands.pop() if name == "CALL_KW" else self._keywords, ()
        function, *arguments = (x for x in operands if x is not _NULL)
        if name == "CALL_FUNCTION_EX":
            self._reads.arrange(arguments)
            arguments = [Unknown((*arguments,))]
        if function is _NEW_FUNCTION:
            return FOLLOWED
        if function is super and not arguments:
            with suppress(LookupError):
                arguments = [frame.f_locals[x] for x in ("__class__", frame.f_code.co_varnames[0])]
        split = len(arguments) - len(keywords)
        options = dict(zip(keywords, arguments[split:], strict=True))
        return call(self._reads, function, arguments[:split], options)

    def _read_defaults(self, frame: FrameType) -> None:
        if frame.f_code.co_argcount + frame.f_code.co_kwonlyargcount:
            for function in self._reads.functions.get(frame.f_code, ()):
                for name in "__defaults__", "__kwdefaults__":
                    if getattr(function, name):
                        defaults = self._reads.load(function, guards.attribute, name)
                        self._reads.guards.contents(defaults)


def _is_part_of_the_function(frame: FrameType) -> bool:
    """A module that it imports is not, and nor is what core calls, such as a plugin."""
    while (caller := frame.f_back) and not _shadow_of(caller):
        frame, module = caller, str(caller.f_globals.get("__name__"))
        if (author := kinds.author_of(module)) is Author.KERNPORT:
            return not module.startswith("kernport.")
        if author is Author.USER or "importlib" in module:
            return False
    return True


def _check_cleanup(code: CodeType, in_handlers: bool) -> None:
    """Were the trace given up inside the block, the cleanup would run unwatched, then again."""
    if assigns(code, in_handlers):
        raise Unreplayable("it assigns in a `finally`, an `except` or an `__exit__`")


def _key(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else _built("BUILD_SLICE", parts)


def _built(name: str, items: list[Any]) -> Any:
    if name == "BUILD_LIST":
        return items
    makers: dict[str, Callable[[list[Any]], Any]] = {
        "BUILD_TUPLE": tuple,
        "BUILD_SLICE": lambda ends: slice(*ends),
    }
    is_known = name in makers and Unknown not in map(type, items)
    return makers[name](items) if is_known else Unknown((*items,))


def _shadow_of(frame: FrameType | None) -> _Shadow | None:
    return frame.f_trace if frame and type(frame.f_trace) is _Shadow else None


def _nearest_shadow(frame: FrameType | None) -> _Shadow | None:
    while frame and not _shadow_of(frame):
        frame = frame.f_back
    return _shadow_of(frame)
