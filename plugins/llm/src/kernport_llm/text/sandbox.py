"""Jinja as transformers sets it up for chat templates, and with limits on a template's work."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

import kernport as kp

MOST_STEPS = 2_000_000  # turns of loops, and calls
LONGEST = 1 << 27  # characters in the output, or items in a value that an operator makes


class Program:
    def __init__(self, source: str) -> None:
        sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        sandbox.filters |= {"tojson": _to_json, "counted": _counted}
        helpers = {"raise_exception": _reject, "strftime_now": _strftime_now}
        with _blaming_the_template():
            tree = sandbox.parse(source)
            for loop in list(tree.find_all(nodes.For)):
                loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None)
            tree.set_environment(sandbox)
            self._template = sandbox.from_string(tree, helpers)

    def render(self, variables: Mapping[str, object]) -> str:
        pieces, length = [], 0
        with _blaming_the_template():
            for piece in self._template.generate({**variables, _STEPS: count()}):
                _check_size(length := length + len(piece))
                pieces.append(piece)
        return "".join(pieces)


@contextmanager
def _blaming_the_template() -> Iterator[None]:
    try:
        yield
    except kp.KernportError:
        raise
    except SecurityError as error:
        raise kp.FormatError(f"the model's chat template was refused: {error}") from error
    except Exception as error:  # a program can fail in any way
        raise kp.FormatError(f"the model's chat template is broken: {error}") from error


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**"})

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        # By default a forbidden attribute would print as nothing, and the prompt be quietly wrong.
        raise SecurityError(f"it reads the attribute {attribute!r}")

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _step(context)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        a, b = (len(x) if isinstance(x, Sized) else x for x in (left, right))
        if isinstance(left, Sized) or isinstance(right, Sized):
            if isinstance(a, int) and isinstance(b, int):
                _check_size(a + b if operator == "+" else a * b)
        elif isinstance(a, int) and isinstance(b, int) and operator != "+":
            bits = a.bit_length() * b if operator == "**" else a.bit_length() + b.bit_length()
            if bits > 4096:
                raise SecurityError("it computes a number of more than 4,096 bits")
        return super().call_binop(context, operator, left, right)


_STEPS = "steps so far"  # not a name that a template can spell


def _step(context: Context) -> None:
    if next(context[_STEPS]) == MOST_STEPS:
        raise SecurityError(f"it takes more than {MOST_STEPS:,} steps")


@jinja2.pass_context
def _counted(context: Context, items: Iterable[object]) -> Iterator[object]:
    for item in items:
        _step(context)
        yield item


def _check_size(size: int) -> None:
    if size > LONGEST:
        raise SecurityError(f"it makes a value longer than {LONGEST:,}")


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _reject(reason: str) -> NoReturn:
    raise kp.InvalidArgument(f"the model's chat template rejects these messages: {reason}")


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
