"""A model's tokenizer, whichever kind of file it came from."""

import re
import threading
from collections.abc import Iterable, Iterator
from functools import cached_property

import tokenizers

import kernport as kp
from kernport_llm.text.chat import ChatTemplate, Messages, checked_messages

# Marks special-token text that came from a message. Unicode reserves it for use inside programs.
_LITERAL = "\ufdd0"


class Tokenizer:
    def __init__(
        self, engine: tokenizers.Tokenizer, bos_id: int | None, chat_template: ChatTemplate | None
    ) -> None:
        """`bos_id` is the token that the model wants first in every sequence, if any."""
        self.bos_id = bos_id
        self.chat_template = chat_template
        self._engine = engine
        self._lock = threading.Lock()  # `encode_special_tokens` is state of the engine

    def encode(self, text: str, add_special: bool = True) -> list[int]:
        ids = self._encode(text, literal=False)
        return self._with_bos(ids) if add_special else ids

    def encode_chat(self, messages: Messages) -> list[int]:
        """The prompt that asks for a reply. Only the template can put special tokens in it."""
        if self.chat_template is None:
            raise kp.Unsupported("this model has no chat template: use generate")
        text = self.chat_template.render(
            [
                {key: self._mark(value) for key, value in m.items()}
                for m in checked_messages(messages)
            ]
        )
        if _LITERAL not in text:
            return self.encode(text)

        ids = []
        pieces = re.split(f"(?<!{_LITERAL})({self._special_pattern})", text)
        for index, piece in enumerate(pieces):  # ordinary text and special tokens by turns
            ids += self._encode(piece.replace(_LITERAL, ""), literal=index % 2 == 0)
        return self._with_bos(ids)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, less special tokens."""
        return str(self._engine.decode(list(ids)))

    def stream(self, ids: Iterable[int], continues: bool) -> Iterator[str]:
        """Yield the text of `ids` as they arrive, holding back a character until it is whole.

        SentencePiece drops the space that starts a text, so say whether this `continues` one.
        """
        # The library's DecodeStream would lose what it holds at the end, and raises on stray bytes.
        letter = self._encode("a", literal=True)
        lead = letter if continues else []
        held: list[int] = []
        text = ""
        for id in ids:
            held.append(id)
            text = self.decode(lead + held)[len(self.decode(lead)) :]
            if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text
                lead, held, text = letter, [], ""
        if text:
            yield text

    def _encode(self, text: str, literal: bool) -> list[int]:
        if not isinstance(text, str):
            raise kp.DTypeError(f"expected text, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise kp.InvalidArgument(f"the text is not valid Unicode: {error}") from error
        with self._lock:
            self._engine.encode_special_tokens = literal
            return list(self._engine.encode(text, add_special_tokens=False).ids)

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if self.bos_id is None or ids[:1] == [self.bos_id] else [self.bos_id, *ids]

    def _mark(self, text: str) -> str:
        return re.sub(f"(?={self._special_pattern})", _LITERAL, text.replace(_LITERAL, ""))

    @cached_property
    def _special_pattern(self) -> str:
        added = self._engine.get_added_tokens_decoder().values()
        special = sorted((token.content for token in added if token.special), key=len, reverse=True)
        return "|".join(map(re.escape, special)) or "(?!)"
