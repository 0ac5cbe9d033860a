"""Chat templates, which are programs from a model's publisher and so run in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

import kernport as kp

Messages = Sequence[Mapping[str, str]]


def checked_messages(messages: Messages) -> Messages:
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise kp.DTypeError(f"messages must be a list of dicts, not {type(messages).__name__}")
    if not messages:
        raise kp.InvalidArgument("there are no messages")
    for index, message in enumerate(messages):
        if not (isinstance(message, Mapping) and {"role", "content"} <= message.keys()):
            raise kp.InvalidArgument(f'message {index} is not a dict with "role" and "content"')
        for key, value in message.items():
            if not isinstance(value, str):
                raise kp.DTypeError(f"the {key} of message {index} is not text")
    return messages


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    bos_token: str
    eos_token: str

    def render(self, messages: Messages) -> str:
        """The conversation as the model saw it in training, up to where the reply starts."""
        try:
            return self._compiled.render(
                messages=messages,
                add_generation_prompt=True,
                bos_token=self.bos_token,
                eos_token=self.eos_token,
                tools=None,
                documents=None,
            )
        except kp.KernportError:
            raise
        except SecurityError as error:
            raise kp.FormatError(f"the model's chat template was refused: {error}") from error
        except Exception as error:  # a program can fail in any way
            raise kp.FormatError(f"the model's chat template is broken: {error}") from error

    @cached_property
    def _compiled(self) -> jinja2.Template:
        # Publishers write for the environment that transformers provides.
        sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        sandbox.filters["tojson"] = _to_json
        helpers = {"raise_exception": _reject, "strftime_now": _strftime_now}
        return sandbox.from_string(self.source, helpers)


class _Sandbox(ImmutableSandboxedEnvironment):
    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        # By default a forbidden attribute would print as nothing, and the prompt be quietly wrong.
        raise SecurityError(f"it reads the attribute {attribute!r}")


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _reject(reason: str) -> NoReturn:
    raise kp.InvalidArgument(f"the model's chat template rejects these messages: {reason}")


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
