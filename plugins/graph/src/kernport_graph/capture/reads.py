"""What each kind of instruction makes a trace depend on.

A method is called just before its instruction runs. It gives the instruction's result, as far as
that can be known, or a `Later`. Operands may be `Unknown`.
"""

import gc
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    UnionType,
)
from typing import Any, NamedTuple

import numpy as np

from kernport.arguments import is_same
from kernport.devices import DeviceArray
from kernport.views import View
from kernport_graph.capture import guards, kinds
from kernport_graph.capture.arrays import Arrays
from kernport_graph.capture.guards import MISSING, Getter, Guards
from kernport_graph.capture.kinds import CONTAINERS, Author, Unknown, Unreplayable, is_plain
from kernport_graph.graph import Tensor
from kernport_graph.sizes import Size
from kernport_graph.tracing import current_tracer

#: Worked out here as well, for plain values, since indices and keys are made of them.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "**": operator.pow,
    "//": operator.floordiv,
    "%": operator.mod,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "[]": operator.getitem,
    "UNARY_NEGATIVE": operator.neg,
    "BUILD_STRING": lambda *parts: "".join(parts),
    **dict.fromkeys(["FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "with format"], format),
}
_BUILT_IN_ITEMS = dict.__getitem__, list.__getitem__, tuple.__getitem__


class Later(NamedTuple):
    """Gives the result once the instruction has run, from what the functions in it returned."""

    result: Callable[[list[Any]], Any]


#: For Python code that is followed in its own turn. A finalizer may have run too, and given None.
FOLLOWED = Later(lambda returned: next((x for x in returned[::-1] if x is not None), Unknown()))


class Reads:
    def __init__(self, roots: Sequence[Any]) -> None:
        self.guards = Guards(roots)
        self.arrays = Arrays(self.guards)
        #: The functions that have been met, by their code and by each of their free variables.
        self.functions: dict[CodeType, list[FunctionType]] = {}
        self.closures: dict[str, list[FunctionType]] = {}
        self._undo: list[Callable[[], Any]] = []

    def undo(self) -> None:
        """Take back what the trace has counted and appended, before the function runs again."""
        while self._undo:
            self._undo.pop()()

    def load(self, holder: Any, get: Getter, key: Any, counts: bool = False) -> Any:
        old = get(holder, key)
        is_counter = counts and (type(old) is int or old is MISSING)
        value = (self.guards.count if is_counter else self.guards.read)(holder, get, key)
        if type(value) is FunctionType:
            self.meet(value)
        return value

    def store(self, holder: Any, get: Getter, key: Any, value: Any) -> None:
        """A replay assigns nothing. That will do for a counter, and where nothing changes."""
        if type(holder) is Unknown:
            if any(map(self.guards.is_outside, holder.sources)):
                raise Unreplayable(f"it assigns to {key!r}")
        elif not self.guards.is_outside(holder):
            return
        elif self.guards.is_counter(holder, get, key):
            put = partial(setattr, holder) if get is guards.attribute else holder.__setitem__
            old = get(holder, key)
            undo = partial(holder.pop, key) if old is MISSING else partial(put, key, old)
            self._undo.append(undo)
        elif not guards.is_equal(self.load(holder, get, key), value):
            raise Unreplayable(f"it assigns to {key!r}")

    def append(self, container: Any, value: Any) -> None:
        """A list from outside that is only appended to counts calls, as a counter does."""
        if type(container) is not list or not self.guards.is_outside(container):
            self.change(container)
        elif any(isinstance(x, np.ndarray | View) for x in self.leaves([value])):
            raise Unreplayable("it appends an array to a list from outside")
        else:
            length = self.guards.count(container, guards.length, None)
            self._undo.append(partial(container.__delitem__, slice(length, None)))

    def meet(self, function: FunctionType) -> None:
        if function not in (known := self.functions.setdefault(function.__code__, [])):
            known.append(function)
            for name in function.__code__.co_freevars if self.guards.is_outside(function) else ():
                self.closures.setdefault(name, []).append(function)

    def attribute(self, holder: Any, name: str, counts: bool = False) -> Any:
        kind = type(holder)
        if kind is Unknown:
            found = [self.attribute(each, name) for each in self.leaves([holder])]
            known = [x for x in found if not isinstance(x, Later)]
            return Later(lambda returned: Unknown((holder, *known, *returned)))
        if is_plain(holder) or issubclass(kind, np.ndarray | np.dtype | View | Size):
            return self._of_array(holder, name)
        if issubclass(kind, ModuleType):
            self.guards.add_root(holder)
        owner, static = _in_classes(holder, name)
        if owner is not None and not self.guards.is_outside(holder):
            self.guards.add_root(owner)
            self.load(owner, guards.own, name)
        if _runs_python(holder, name, static):
            if isinstance(static, cached_property) and self.guards.is_outside(holder):
                raise Unreplayable(f"it assigns to {name!r}")
            self.guards.read(holder, guards.own, name)
            self.guards.add_root(owner := owner or kind)
            self.guards.read(owner, guards.own, name)
            if isinstance(static, property):
                self.load(static, guards.attribute, "fget")
            return FOLLOWED
        value = guards.attribute(holder, name)
        if static is not MISSING and value is not guards.attribute(holder, name):
            if type(value) is MethodType:
                self.load(holder, guards.method, name)
            if type(value) is MethodType or type(value) is BuiltinFunctionType:
                return value
        value = self.load(holder, guards.attribute, name, counts)
        return Unknown() if value is MISSING else value

    def item(self, holder: Any, key: Any, counts: bool = False) -> Any:
        if isinstance(holder, View):
            return self.hand_over([key])
        if type(holder) is Unknown:
            self.use([holder, key])
            return holder
        if isinstance(holder, np.ndarray) and kinds.is_basic(key):
            with suppress(Exception):
                view = holder[key if ... in _as_tuple(key) else (*_as_tuple(key), ...)]
                if view.ndim == 0:
                    self.arrays.touch(view)
                return holder[key]
        if isinstance(holder, np.ndarray) and _is_known_index(key):
            self.use([key])
            with suppress(Exception):
                self.arrays.touch(holder, key)
                return Unknown()
        if type(holder) in (list, tuple) and type(key) is slice and is_plain(key):
            self.guards.contents(holder)
            return holder[key]
        if self.has_items(holder, key):
            if not isinstance(holder, dict) and not counts:
                self.guards.read(holder, guards.length, None)
            value = self.load(holder, guards.item, key, counts)
            if value is MISSING and isinstance(holder, defaultdict) and not counts:
                self.change(holder)
            return Unknown() if value is MISSING else value
        if isinstance(holder, CONTAINERS):
            self.use([key])
            return self.arrange([holder])
        return self.operate("[]", [holder, key])

    def store_item(self, holder: Any, key: Any, value: Any) -> Later | None:
        if isinstance(holder, View):
            return self.hand_over([key, value])
        if isinstance(holder, np.ndarray):
            if not _is_stored_already(holder, key, value):
                self.write(holder, [key, value])
        elif self.has_items(holder, key) or type(holder) is Unknown:
            self.use([holder] if type(holder) is Unknown else [])
            self.store(holder, guards.item, key, value)
        elif not kinds.is_followed(getattr(type(holder), "__setitem__", None)):
            self.change(holder)
            self.use([key, value] if kinds.is_array_like(holder) else [])
        return None

    def operate(self, symbol: str, operands: Sequence[Any]) -> Any:
        """An operator, or anything else that may look into its operands but knows no class."""
        if any(isinstance(x, View) for x in operands):
            return self.hand_over(operands)
        if symbol == "|" and all(isinstance(x, type | UnionType | NoneType) for x in operands):
            return operator.or_(*operands)
        if symbol in _OPERATORS and all(map(is_plain, operands)):
            with suppress(Exception):
                return _OPERATORS[symbol](*operands)
        is_in_place = symbol.endswith("=") and symbol not in ("==", "!=", "<=", ">=")
        if is_in_place and isinstance(operands[0], np.ndarray):
            self.write(operands[0], operands[1:])
            return operands[0]
        if is_in_place and isinstance(operands[0], CONTAINERS) and type(operands[0]) is not tuple:
            self.change(operands[0])
        if symbol in ("+", "+=", "*", "|") and all(type(x) in (*CONTAINERS, int) for x in operands):
            return self.arrange(operands)
        self.use(operands, instances=False)
        if any(type(x) is Size for x in operands) and all(isinstance(x, int) for x in operands):
            return FOLLOWED
        return Later(lambda returned: Unknown(tuple(returned)))

    def test(self, value: Any) -> None:
        """Its truth, or its length."""
        if isinstance(value, CONTAINERS):
            self.guards.read(value, guards.length, None)
        else:
            self.use([value], instances=False)

    def contains(self, key: Any, container: Any) -> Any:
        if type(container) in (dict, set, frozenset) and kinds.is_key(key):
            return self.guards.read(container, guards.contains, key)
        return self.operate("in", [key, container])

    def match(self, subject: Any) -> None:
        if type(subject) in (Tensor, Size):
            raise Unreplayable("it matches an array or a size against a pattern")
        self.use([subject])

    def compare_identity(self, left: Any, right: Any) -> None:
        are_arrays = all(isinstance(x, np.ndarray | View) for x in (left, right))
        if are_arrays and left is not right and Tensor in (type(left), type(right)):
            raise Unreplayable("it asks whether two arrays are one object")

    def arrange(self, operands: Sequence[Any]) -> Later:
        """Iterating, unpacking and building containers."""
        for x in operands:
            if isinstance(x, np.ndarray) and x.ndim < 2:  # Its items are copies.
                self.arrays.touch(x)
            elif not isinstance(x, (*CONTAINERS, np.ndarray, Unknown)) and hasattr(x, "__iter__"):
                self.use([x] if self.guards.is_outside(x) else [], instances=False)
        self.leaves(operands)
        return Later(lambda returned: Unknown((*operands, *returned)))

    def bind(self, unknown: Unknown, value: Any) -> None:
        """A variable shows what an unknown value was. NumPy's scalars are copies of elements."""
        if _holds_scalars(value):
            self.use([unknown])

    def hand_over(self, operands: Sequence[Any]) -> Later:
        """A call of kernport's. What it does not put in the graph, it may have read."""
        since, leaves = len(self.arrays.held), self.leaves(operands)

        def result(returned: list[Any]) -> Any:
            rest = (x for x in leaves if not kinds.is_immutable(x))
            self.use([x for x in rest if not self.arrays.is_held(x, since)], instances=False)
            return FOLLOWED.result(returned)

        return Later(result)

    def use(self, values: Iterable[Any], instances: bool = True) -> None:
        """Code that is not followed may read all that these hold.

        Without `instances`, it can reach the attributes of the user's only through their methods.
        """
        seen: dict[int, Any] = {}
        pending = self.leaves(values, seen)
        while pending:
            value = pending.pop()
            if isinstance(value, DeviceArray):
                raise Unreplayable("it reads an array on a device")
            if kinds.is_immutable(value):
                continue
            if is_array := kinds.is_array_like(value):
                self.arrays.touch(value)
            if kinds.is_instance(value):
                if instances or kinds.author_of(type(value).__module__) is not Author.USER:
                    pending += self.leaves(self._attributes(value), seen)
            elif not is_array and self.guards.is_outside(value):
                raise Unreplayable(f"it uses a {type(value).__name__}, whose state is hidden")

    def unwrapped(
        self, function: Any, arguments: list[Any], options: Mapping[str, Any]
    ) -> tuple[Any, list[Any], Mapping[str, Any]]:
        """The function that a call comes down to, with all its arguments."""
        while True:
            part = partial(self.load, function, guards.attribute)
            if type(function) is MethodType:
                function, arguments = part("__func__"), [part("__self__"), *arguments]
            elif isinstance(function, partial):
                arguments = [*self.guards.contents(part("args")), *arguments]
                self.guards.contents(part("keywords"))
                function, options = part("func"), {**function.keywords, **options}
            elif _is_jitted(function):
                function = part("__wrapped__")
            elif type(method := _in_classes(function, "__call__")[1]) is FunctionType and (
                not isinstance(function, type)
            ):
                function = self.attribute(function, "__call__")
                function = function if type(function) is MethodType else method
            else:
                if type(function) is FunctionType:
                    self.meet(function)
                return function, arguments, options

    def _of_array(self, holder: Any, name: str) -> Any:
        value = Unknown()
        with suppress(Exception):
            value = getattr(holder, name)
        is_harmless = isinstance(value, np.ndarray | np.dtype) or is_plain(value) or callable(value)
        if isinstance(holder, np.ndarray) and not is_harmless and name != "flags":
            self.arrays.touch(holder)
        return value

    def write(self, array: np.ndarray, operands: Sequence[Any]) -> None:
        if self.guards.is_outside(array) or is_in_body():
            raise Unreplayable("NumPy writes to an array from outside, or in a branch or a loop")
        if Tensor in map(type, self.leaves(operands)):
            raise Unreplayable("it assigns traced values to a part of a NumPy array")
        self.use([array, *operands])

    def change(self, container: Any) -> None:
        if self.guards.is_outside(container):
            raise Unreplayable(f"it changes a {type(container).__name__} from outside")

    def has_items(self, holder: Any, key: Any) -> bool:
        """Whether `guards.item` finds what `holder[key]` does."""
        if getattr(type(holder), "__getitem__", None) not in _BUILT_IN_ITEMS:
            return False
        if isinstance(holder, dict):
            return kinds.is_key(key)
        return type(key) is int

    def _attributes(self, instance: Any) -> Iterator[Any]:
        if hasattr(instance, "__dict__"):
            yield self.load(instance, guards.attribute, "__dict__")
        for kind in type(instance).__mro__:
            for name, static in vars(kind).items():
                if type(static) is MemberDescriptorType:
                    yield self.load(instance, guards.attribute, name)

    def leaves(self, values: Iterable[Any], seen: dict[int, Any] | None = None) -> list[Any]:
        """What the values hold, through containers, iterators and bound methods, all guarded."""
        leaves, pending, seen = [], [*values], {} if seen is None else seen
        while pending:
            if is_plain(value := pending.pop()) or value is MISSING or id(value) in seen:
                continue
            seen[id(value)] = value
            if type(value) is Unknown:
                pending += value.sources
            elif isinstance(value, CONTAINERS):
                pending += self.guards.contents(value)
            elif type(value) is slice:
                pending += value.start, value.stop, value.step
            elif type(value) is MethodType or isinstance(value, partial):
                function, arguments, options = self.unwrapped(value, [], {})
                pending += [function, *arguments, *options.values()]
            elif type(value) is BuiltinFunctionType:
                pending.append(self.load(value, guards.attribute, "__self__"))
            elif _is_adapter(value) and not self.guards.is_outside(value):
                pending += gc.get_referents(value)
            else:
                leaves.append(value)
                if type(value) is FunctionType:
                    self.meet(value)
        return leaves


def is_in_body() -> bool:
    """A branch is traced whether or not it is taken, and a loop once for all its turns."""
    return (tracer := current_tracer()) is not None and tracer.parent is not None


def _is_known_index(key: Any) -> bool:
    parts = (x for each in _as_tuple(key) for x in (each if type(each) is list else [each]))
    return all(is_plain(x) or type(x) is np.ndarray for x in parts)


def _is_stored_already(array: np.ndarray, key: Any, value: Any) -> bool:
    """As in the last step of `array[key] += x`."""
    is_view = kinds.is_basic(key) and isinstance(value, np.ndarray) and value.ndim > 0
    return is_view and is_same(value, array[key])


def _in_classes(holder: Any, name: str) -> tuple[type | None, Any]:
    """The class from which it would inherit an attribute, and what that class has there."""
    classes: Sequence[type] = holder.__mro__ if isinstance(holder, type) else type(holder).__mro__
    if type(holder) is super:
        parts: Any = holder
        classes = parts.__self_class__.__mro__
        classes = classes[classes.index(parts.__thisclass__) + 1 :]
    return next(
        ((each, vars(each)[name]) for each in classes if name in vars(each)), (None, MISSING)
    )


def _runs_python(holder: Any, name: str, static: Any) -> bool:
    """Whether reading the attribute may have effects, so that only the function itself may."""
    kind, descriptor = type(holder), type(static)
    if type(kind.__getattribute__) is FunctionType:
        return True
    if isinstance(static, property):
        return type(static.fget) is FunctionType
    if name in getattr(holder, "__dict__", ()) and not isinstance(holder, type):
        return False
    if static is MISSING:
        hook = getattr(holder if isinstance(holder, ModuleType) else kind, "__getattr__", None)
        return type(hook) is FunctionType
    is_python = type(getattr(descriptor, "__get__", None)) is FunctionType
    return is_python and kinds.author_of(descriptor.__module__) is not Author.KERNPORT


def _holds_scalars(value: Any) -> bool:
    is_nested = type(value) in (list, tuple)
    return any(map(_holds_scalars, value)) if is_nested else isinstance(value, np.generic)


def _is_adapter(value: Any) -> bool:
    """An iterator or a view of a dict, as built in. A generator's code is followed instead."""
    kind = type(value)
    is_built_in = kind.__module__ in ("builtins", "itertools") and kind is not GeneratorType
    return is_built_in and hasattr(kind, "__iter__") and not kinds.is_array_like(value)


def _is_jitted(function: Any) -> bool:
    is_ours = kinds.author_of(type(function).__module__) is Author.KERNPORT
    return is_ours and hasattr(function, "__wrapped__")


def _as_tuple(key: Any) -> tuple[Any, ...]:
    return key if type(key) is tuple else (key,)
