"""Symbolic sizes: polynomials that answer questions from an example, and note each answer.

Code written for plain integers takes the same path for all sizes that give the same answers. So the
answers, or guards, say exactly which sizes a trace is right for.
"""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache, partial
from numbers import Number
from typing import Any, TypeAlias

import numpy as np

from kernport.dtypes import DType
from kernport.errors import InvalidArgument
from kernport.views import Symbolic, View

#: A product of symbols in the order of their making, and a sum of multiples of such products.
Product: TypeAlias = tuple["Symbol", ...]
Terms: TypeAlias = frozenset[tuple[Product, int]]
Relation: TypeAlias = Callable[[int, int], bool]

_SERIALS = itertools.count()
_hashing_by_form: ContextVar[bool] = ContextVar("hashing_by_form", default=False)


class Scope:
    """Symbols whose values become known together, and the guards that can be checked then."""

    def __init__(self) -> None:
        self.serial = next(_SERIALS)
        self.axes: dict[Terms, Symbol] = {}
        self.guards: dict[tuple[Terms, Relation], None] = {}
        self.quotients: dict[tuple[Terms, Terms], Symbol] = {}
        #: Once its graph is finished, questions about it shape nothing and are not noted.
        self.sealed = False

    def new(self, name: str, example: int) -> Any:
        symbol = Symbol(name, example, self)
        size = Size(frozenset({((symbol,), 1)}))
        self.axes[size.terms] = symbol
        return size

    def admits(self, values: "Values") -> bool:
        return all(relation(values[terms], 0) for terms, relation in self.guards)


@dataclass(eq=False)
class Symbol:
    """The size of an axis, or else a quotient that is no polynomial."""

    name: str
    example: int
    scope: Scope
    quotient: tuple[Terms, Terms] | None = None
    #: Whether a guard has left it no value but the example.
    pinned: bool = False
    serial: int = field(default_factory=_SERIALS.__next__)


class Values(dict[Symbol | Terms, int]):
    """The values of symbols, and of each size that has been worked out from them."""

    def __missing__(self, key: Symbol | Terms) -> int:
        if not isinstance(key, Symbol):
            value = sum([math.prod(map(self.__getitem__, of), start=times) for of, times in key])
        elif key.quotient:
            value = self[key.quotient[0]] // self[key.quotient[1]]
        else:
            value = self.unknown(key)
        self[key] = value
        return value

    def unknown(self, symbol: Symbol) -> int:
        raise InvalidArgument(f"the size {symbol.name} has no value outside the trace that made it")

    def of(self, value: Any) -> Any:
        """A size's value. Anything else stands for itself."""
        return self[value.terms] if type(value) is Size else value

    def all(self, sizes: Iterable[Any]) -> tuple[int, ...]:
        return tuple([self[size.terms] if type(size) is Size else size for size in sizes])


class Examples(Values):
    """The values with which the trace was made."""

    def unknown(self, symbol: Symbol) -> int:
        return symbol.example


def _either(symbolic: Callable[[Terms, Terms], Any] | None, plain: Any, swap: bool = False) -> Any:
    """An operator that stays symbolic with an `int`, and else takes the example's value."""

    def method(self: "Size", other: Any) -> Any:
        if symbolic and isinstance(other, int):
            key: Any = getattr(other, "terms", other)
            return _answer(symbolic, self.terms, key, swap)
        if not isinstance(other, Number | np.bool):
            return NotImplemented
        return plain(other, int(self)) if swap else plain(int(self), other)

    return method


@lru_cache(4096)
def _answer(symbolic: Callable[[Terms, Terms], Any], own: Terms, other: Any, swap: bool) -> Any:
    """A graph asks the same few questions at each of its calls, and one guard serves them all."""
    other = other if isinstance(other, frozenset) else _terms(other)
    return symbolic(other, own) if swap else symbolic(own, other)


def _both(symbolic: Callable[[Terms, Terms], Any] | None, plain: Any) -> tuple[Any, Any]:
    return _either(symbolic, plain), _either(symbolic, plain, swap=True)


def _add(left: Terms, right: Terms) -> Any:
    return _collect([*left, *right])


def _subtract(left: Terms, right: Terms) -> Any:
    return _collect([*left, *((of, -times) for of, times in right)])


def _multiply(left: Terms, right: Terms) -> Any:
    return _collect((a + b, m * n) for a, m in left for b, n in right)


def _divide(left: Terms, right: Terms) -> Any:
    dividend, divisor = _collect(left), _collect(right)
    if not divisor or (type(dividend) is int and type(divisor) is int):
        return int(dividend) // int(divisor)
    # Long division takes out what it can. Whatever it takes, the rest makes the answer right.
    leading, factor = max(_terms(divisor), key=_degree)
    whole, rest = 0, dividend
    while rest_terms := _terms(rest):
        of, times = max(rest_terms, key=_degree)
        others = list(of)
        if times % factor or any(of.count(each) < leading.count(each) for each in leading):
            return whole + _quotient(rest, divisor)
        for each in leading:
            others.remove(each)
        part = _collect([(tuple(others), times // factor)])
        whole, rest = whole + part, rest - part * divisor
    return whole


def _quotient(dividend: Any, divisor: Any) -> Any:
    if type(dividend) is int and type(divisor) is int:
        return dividend // divisor
    key = _terms(dividend), _terms(divisor)
    scope = _latest_scope(key[0] | key[1])
    if key not in scope.quotients:
        name = f"({_bracketed(dividend)} // {_bracketed(divisor)})"
        scope.quotients[key] = Symbol(name, example(dividend) // example(divisor), scope, key)
    return _collect([((scope.quotients[key],), 1)])


def _remainder(left: Terms, right: Terms) -> Any:
    return _collect(left) - _divide(left, right) * _collect(right)


def _equal(left: Terms, right: Terms) -> bool:
    difference = _subtract(left, right)
    if type(difference) is int:
        return difference == 0
    if _never_negative(difference - 1) or _never_negative(-difference - 1):
        return False
    answer = bool(difference.example == 0)
    if _guard(difference, operator.eq if answer else operator.ne) and answer:
        products = [of for of, _ in difference.terms if of]
        if len(products) == len(products[0]) == 1:
            products[0][0].pinned = True
            _answer.cache_clear()
    return answer


def _at_least(left: Terms, right: Terms) -> bool:
    difference = _subtract(left, right)
    answer = bool(example(difference) >= 0)
    if not _never_negative(difference if answer else -difference - 1):
        _guard(difference, operator.ge if answer else operator.lt)
    return answer


class Size(Symbolic):
    """An integer that may differ from call to call.

    `+ - * // %` give other sizes. All else that an `int` does is answered from the example, and a
    call that would answer differently gets a trace of its own.
    """

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.example: int = sum(math.prod((x.example for x in of), start=n) for of, n in terms)

    __add__, __radd__ = _both(_add, operator.add)
    __sub__, __rsub__ = _both(_subtract, operator.sub)
    __mul__, __rmul__ = _both(_multiply, operator.mul)
    __floordiv__, __rfloordiv__ = _both(_divide, operator.floordiv)
    __mod__, __rmod__ = _both(_remainder, operator.mod)
    __divmod__, __rdivmod__ = _both(lambda a, b: (_divide(a, b), _remainder(a, b)), divmod)
    __truediv__, __rtruediv__ = _both(None, operator.truediv)
    __pow__, __rpow__ = _both(None, operator.pow)
    __lshift__, __rlshift__ = _both(None, operator.lshift)
    __rshift__, __rrshift__ = _both(None, operator.rshift)
    __and__, __rand__ = _both(None, operator.and_)
    __or__, __ror__ = _both(None, operator.or_)
    __xor__, __rxor__ = _both(None, operator.xor)
    __ge__, __le__ = _both(_at_least, operator.ge)
    __lt__, __gt__ = _both(lambda a, b: not _at_least(a, b), operator.lt)
    __eq__ = _either(_equal, operator.eq)

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    __floor__ = __ceil__ = __trunc__ = __pos__

    def __invert__(self) -> Any:
        return -1 - self

    def __round__(self, digits: int | None = None) -> int:
        return round(int(self), digits)

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return not _equal(self.terms, frozenset())

    def __index__(self) -> int:
        _equal(self.terms, _terms(self.example))
        return self.example

    def __hash__(self) -> int:
        return hash(self.terms) if _hashing_by_form.get() else hash(int(self))

    def __repr__(self) -> str:
        return repr(int(self))

    def __format__(self, specification: str) -> str:
        return format(int(self), specification)

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return int, (int(self),)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` takes it for what it stands for."""
        return int

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(f"'int' object has no attribute {name!r}")
        return getattr(int(self), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """It stays symbolic only in an array of objects."""
        if dtype is None or np.dtype(dtype) != object:
            return np.array(int(self), dtype)
        box = np.empty((), object)
        box.flat[0] = self
        return box

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """As a Python number, which leaves the dtype to the arrays."""
        if any(isinstance(x, View) for x in (*inputs, *options.get("out", ()))):
            return NotImplemented
        has_objects = any(isinstance(x, np.ndarray) and x.dtype.hasobject for x in inputs)
        convert: Any = partial(np.array, dtype=object) if has_objects else int
        inputs = tuple(convert(x) if type(x) is Size else x for x in inputs)
        return getattr(ufunc, method)(*inputs, **options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if any(issubclass(each, View) for each in types):
            return NotImplemented
        plain = [int(x) if type(x) is Size else x for x in arguments]
        return function.__wrapped__(*plain, **options)

    @property
    def formula(self) -> str:
        def term(of: Product, times: int) -> str:
            return "*".join([str(times)] * (times != 1 or not of) + [each.name for each in of])

        text = " + ".join(term(*each) for each in sorted(self.terms, key=_degree, reverse=True))
        return text.replace("+ -1*", "- ").replace("+ -", "- ")

    def as_array(self, dtype: DType) -> View:
        from kernport_graph.derived import as_tensor

        tensor: View = as_tensor(self, dtype)
        return tensor


def example(value: Any) -> Any:
    """A size's value in the trace, with no guard: only for choices that are right either way."""
    return value.example if type(value) is Size else value


def formula(value: Any) -> str:
    """A size in terms of its symbols. Any other value as `repr` has it."""
    return value.formula if type(value) is Size else repr(value)


def same(left: Any, right: Any) -> bool:
    """Whether two sizes, or tuples of them, are equal in every call. This notes no guard."""
    if left is right:
        return True
    if isinstance(left, tuple):
        return len(left) == len(right) and all(map(same, left, right))
    difference = left - right
    return type(difference) is not Size and not difference


def symbols(values: Iterable[Any]) -> set[Symbol]:
    """The axes on which the sizes among these values depend."""
    return {axis for value in values if type(value) is Size for axis in _axes(value.terms)}


@contextmanager
def hashing_by_form() -> Iterator[None]:
    """Let sizes be keys without a guard, where missing an equal key only loses a saving."""
    token = _hashing_by_form.set(True)
    try:
        yield
    finally:
        _hashing_by_form.reset(token)


def _axes(terms: Terms) -> Iterator[Symbol]:
    for symbol in (each for of, _ in terms for each in of):
        yield from _axes(symbol.quotient[0] | symbol.quotient[1]) if symbol.quotient else [symbol]


def _terms(value: Any) -> Terms:
    return value.terms if type(value) is Size else frozenset([((), int(value))] if value else [])


def _collect(terms: Iterable[tuple[Product, int]]) -> Any:
    """The sum of some terms, as a plain integer if no symbol is left in it."""
    sums: defaultdict[Product, int] = defaultdict(int)
    for of, times in terms:
        free = sorted((each for each in of if not each.pinned), key=lambda each: each.serial)
        sums[tuple(free)] += math.prod((each.example for each in of if each.pinned), start=times)
    left = frozenset(term for term in sums.items() if term[1])
    return Size(left) if any(of for of, _ in left) else sums[()]


def _degree(term: tuple[Product, int]) -> tuple[int, list[int]]:
    return len(term[0]), [each.serial for each in term[0]]


def _never_negative(value: Any) -> bool:
    return all(n >= 0 and not any(x.quotient for x in of) for of, n in _terms(value))


def _latest_scope(terms: Terms) -> Scope:
    return max((each.scope for of, _ in terms for each in of), key=lambda scope: scope.serial)


def _guard(size: Size, relation: Relation) -> bool:
    """Note that `relation(size, 0)` holds, unless it is too late to matter."""
    if not (scope := _latest_scope(size.terms)).sealed:
        scope.guards[size.terms, relation] = None
    return not scope.sealed


def _bracketed(value: Any) -> str:
    text = formula(value)
    return f"({text})" if any(sign in text for sign in " *") else text
