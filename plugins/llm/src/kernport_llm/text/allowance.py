"""How much work a chat template may do, and what its operations cost."""

import re
from collections.abc import Collection, Mapping
from string import Formatter

from jinja2.exceptions import SecurityError

MOST_STEPS = 2_000_000  # turns of loops, and calls
MOST_TEXT = 1 << 29  # characters in all the values that it makes, together

_ITEM = 64  # characters that an item of a list counts for, beside its own
_WIDEST_FIELD = 1000
_WIDE = re.compile(r"\d{4}|[*{]")  # in a field's format: that wide, or as wide as an argument says
_PERCENT_FIELD = re.compile(r"%(?:\([^%]*\))?([-+ #.*\d]*)")

#: Filters and methods whose result may be any size, and which have no use in a prompt.
UNBOUNDED = frozenset(
    {"batch", "center", "expandtabs", "ljust", "pprint", "rjust", "round", "slice"}
    | {"fromkeys", "to_bytes", "translate", "urlize", "wordwrap", "zfill"}
)


class Allowance:
    """What is left to one rendering."""

    def __init__(self) -> None:
        self._steps, self._text = MOST_STEPS, MOST_TEXT

    def step(self) -> None:
        self._steps -= 1
        if self._steps < 0:
            raise SecurityError(f"it takes more than {MOST_STEPS:,} steps")

    def pay(self, value: object) -> None:
        self._text -= self._size(value)

    def foresee(self, name: str, *operands: object) -> None:
        """Refuse an operator, filter or method whose result could outgrow what is left."""
        match name, operands:
            case _ if name in UNBOUNDED:
                raise SecurityError(f"it uses {name}")
            case "*" | "**", (int(a), int(b)):
                if a.bit_length() * (b if name == "**" else 1) + b.bit_length() > 4096:
                    raise SecurityError("it computes a number of more than 4,096 bits")
            case "*", (int(times), value) | (value, int(times)):
                self._check(self._size(value) * times)
            case "%", (str(text), *values):
                self._check_fields(_PERCENT_FIELD.findall(text), values)
            case "format" | "format_map", (str(text), *values):
                self._check_fields(
                    [form or "" for _, _, form, _ in Formatter().parse(text)], values
                )
            case "replace", (text, old, new, *_):
                self._check(str(text).count(str(old)) * self._size(new))
            case "join", (first, second, *_):  # The filter and the method differ in their order.
                for items, glue in (first, second), (second, first):
                    if isinstance(items, Collection) and isinstance(glue, str):
                        self._check(len(items) * len(glue))
            case "indent" | "tojson", (value, *options):
                widths = (each if isinstance(each, int) else len(str(each)) for each in options)
                self._check(self._size(value) * max(widths, default=0))

    def _check_fields(self, forms: list[str], values: object) -> None:
        if any(map(_WIDE.search, forms)):
            raise SecurityError(f"it formats a field that may be {_WIDEST_FIELD:,} wide or more")
        self._check(len(forms) * (self._size(values) + _WIDEST_FIELD))

    def _size(self, value: object) -> int:
        """A part counts as often as it appears, as it would in the value's text."""
        size, parts = 0, [value]
        while parts:
            part = parts.pop()
            if isinstance(part, str | bytes):
                size += len(part)
            elif isinstance(part, Collection) and type(part).__module__ == "builtins":
                self._check(size := size + _ITEM * len(part))
                parts += [*part, *part.values()] if isinstance(part, Mapping) else part
        self._check(size)
        return size

    def _check(self, size: int) -> None:
        if size > self._text:
            raise SecurityError(f"the text that it makes is longer than {MOST_TEXT:,} characters")
