"""Chat templates, which are programs from a model's publisher and so run in a sandbox."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import kernport as kp

if TYPE_CHECKING:
    from kernport_llm.text.sandbox import Program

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
    tokens: Mapping[str, str]  # the text of bos_token, eos_token and the like

    def render(self, messages: Messages) -> str:
        """The conversation as the model saw it in training, up to where the reply starts."""
        text = self._render(messages)
        system = [m["content"].strip() for m in messages if m["role"] == "system"]
        others = [m for m in messages if m["role"] != "system"]
        if others and any(each not in text for each in system) and self._render(others) == text:
            raise kp.InvalidArgument(
                "the model's chat template has no place for a system message: "
                "put its words in the user's"
            )
        return text

    def _render(self, messages: Messages) -> str:
        return self._program.render(
            {"bos_token": "", "eos_token": "", **self.tokens}
            | {"messages": messages, "add_generation_prompt": True}
            | {"tools": None, "documents": None}
        )

    @cached_property
    def _program(self) -> "Program":
        from kernport_llm.text.sandbox import Program

        return Program(self.source)
