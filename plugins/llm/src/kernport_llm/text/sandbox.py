"""Jinja as transformers sets it up for chat templates, and with limits on a template's work."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

import kernport as kp
from kernport_llm.text.allowance import Allowance

_ALLOWANCE = "what is left"  # not a name that a template can spell


class Program:
    def __init__(self, source: str) -> None:
        sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        filters: dict[str, Any] = sandbox.filters | {"tojson": _to_json}
        sandbox.filters = {name: _metered(name, each) for name, each in filters.items()}
        sandbox.filters |= {"counted": _counted, "paid": _paid}
        del sandbox.globals["lipsum"]
        helpers = {"raise_exception": _reject, "strftime_now": _strftime_now, "namespace": _Space}
        with _blaming_the_template():
            tree = _Meters().visit(sandbox.parse(source))
            tree.set_environment(sandbox)
            self._template = sandbox.from_string(tree, helpers)

    def render(self, variables: Mapping[str, object]) -> str:
        with _blaming_the_template():
            return self._template.render({**variables, _ALLOWANCE: Allowance()})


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
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        # By default a forbidden attribute would print as nothing, and the prompt be quietly wrong.
        raise SecurityError(f"it reads the attribute {attribute!r}")

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # Jinja wraps str.format.
        args = _gathered(name := getattr(method, "__name__", ""), args)
        context[_ALLOWANCE].step()
        context[_ALLOWANCE].foresee(
            name, getattr(method, "__self__", None), *args, *kwargs.values()
        )
        return _paid(context, super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        context[_ALLOWANCE].foresee(operator, left, right)
        return _paid(context, super().call_binop(context, operator, left, right))


class _Meters(NodeTransformer):
    """Puts a filter on each loop, and on whatever makes a value out of the sandbox's sight."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        match super().generic_visit(node):
            case nodes.For() as loop:
                loop.iter = _through("counted", loop.iter)
            case nodes.Output() | nodes.Concat() as joined:
                joined.nodes = [_through("paid", part) for part in joined.nodes]
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") as literal:
                return _through("paid", literal)
            case nodes.Getitem(arg=nodes.Slice()) as copy:
                return _through("paid", copy)
        return node


def _through(name: str, value: nodes.Node) -> nodes.Expr:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @jinja2.pass_context
    def metered(context: Context, /, *args: Any, **kwargs: Any) -> Any:
        args = _gathered(name, args)
        context[_ALLOWANCE].foresee("%" if name == "format" else name, *args, *kwargs.values())
        return _paid(context, context.call(function, *args, **kwargs))

    return metered


def _gathered(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """What is to be joined must be counted first."""
    return (list(args[0]), *args[1:]) if name == "join" and args else args


@jinja2.pass_context
def _counted(context: Context, items: Iterable[object]) -> Iterator[object]:
    for item in items:
        context[_ALLOWANCE].step()
        yield item


@jinja2.pass_context
def _paid(context: Context, value: object) -> object:
    context[_ALLOWANCE].pay(value)
    return value


class _Space(Namespace):
    """Its text leaves out its values, which may grow after it has been paid for."""

    def __repr__(self) -> str:
        return "<Namespace>"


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
