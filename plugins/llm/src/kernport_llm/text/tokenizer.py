"""A model's tokenizer, whichever kind of file it came from."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import tokenizers
from tokenizers import normalizers

import kernport as kp
from kernport_llm.arguments import ContextFull
from kernport_llm.text.chat import ChatTemplate, Messages, checked_messages

# The library looks for special tokens first and normalizes afterwards. So their text stays text if
# it is broken up by a mark that the normalizer takes out. Unicode keeps these three for such uses.
_MARK = "\ufdd0\ufdd1\ufdd2"

# Many fine-tuned models leave the tokens that frame a turn unmarked.
_LOOKS_SPECIAL = re.compile(r"<\|.+\|>|<\uff5c.+\uff5c>|</?s>|<(start|end)_of_turn>")


class Tokenizer:
    chat_advice = "use generate"  # for someone who asks a model without a template to chat

    def __init__(
        self,
        engine: tokenizers.Tokenizer,
        start_ids: Iterable[int],
        chat_template: ChatTemplate | None,
        end_ids: Iterable[int] = (),
        prepare: Callable[[str], str] = str,
    ) -> None:
        """`prepare` rewrites each text before the engine sees it."""
        #: What the model wants first in every sequence: nothing, a BOS token, or GLM's two.
        self.start_ids = list(start_ids)
        #: Tokens that end a text, though the model's settings may not list them.
        self.end_ids = frozenset(end_ids)
        self.chat_template = chat_template
        self._engine, self._prepare = engine, prepare

        added = engine.get_added_tokens_decoder().values()
        special = [each for each in added if each.special or _LOOKS_SPECIAL.fullmatch(each.content)]
        self._special = [each.content for each in special]
        if late := [each for each in special if each.normalized]:  # these would lose the mark first
            engine.add_tokens([_matched_early(each) for each in late])
        steps = [normalizers.Replace(_MARK, ""), engine.normalizer]
        engine.normalizer = normalizers.Sequence([step for step in steps if step is not None])

    @property
    def bos_id(self) -> int | None:
        return self.start_ids[0] if self.start_ids else None

    def encode(
        self, text: str, add_special: bool = True, literal: bool = False, context: int | None = None
    ) -> list[int]:
        """With `literal`, the text of a special token stays text.

        With a `context`, text that is far too long for it is refused without being read through.
        """
        if not isinstance(text, str):
            raise kp.DTypeError(f"expected text, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise kp.InvalidArgument(f"the text is not valid Unicode: {error}") from error
        if context is not None:
            self._refuse_overlong(text, context)
        ids = self._encode(self._literal(text) if literal else text)
        return self.start_ids + ids if add_special and ids[:1] != self.start_ids[:1] else ids

    def encode_chat(self, messages: Messages, context: int | None = None) -> list[int]:
        """The prompt that asks for a reply. Only the template can put special tokens in it."""
        if self.chat_template is None:
            raise kp.Unsupported(f"this model has no chat template: {self.chat_advice}")
        literal = [
            {key: self._literal(value) for key, value in message.items()}
            for message in checked_messages(messages)
        ]
        return self.encode(self.chat_template.render(literal), context=context)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, less special tokens."""
        try:
            return str(self._engine.decode(list(ids)))
        except (TypeError, OverflowError) as error:
            raise kp.InvalidArgument(f"token ids are whole numbers from 0 up: {error}") from error

    def stream(self, ids: Iterable[int], continues: bool) -> Iterator[str]:
        """Yield the text of `ids` as they arrive, holding back a character until it is whole.

        SentencePiece drops the space that starts a text, so say whether this `continues` one.
        """
        # The library's DecodeStream would lose what it holds at the end, and raises on stray bytes.
        letter, letter_length = self._letter
        lead, skip = (letter, letter_length) if continues else ([], 0)
        held: list[int] = []
        text = ""
        for id in ids:
            held.append(id)
            text = self.decode(lead + held)[skip:]
            if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text
                lead, skip, held, text = letter, letter_length, [], ""
        if text:
            yield text

    @cached_property
    def _letter(self) -> tuple[list[int], int]:
        ids = self._encode("a")
        return ids, len(self.decode(ids))

    def _encode(self, text: str) -> list[int]:
        return list(self._engine.encode(self._prepare(text), add_special_tokens=False).ids)

    def _refuse_overlong(self, text: str, context: int) -> None:
        length = 32 * context
        while length < len(text):
            if len(self._encode(text[:length])) > 2 * context:
                raise ContextFull(
                    f"the prompt has {len(text)} characters, which is far more than "
                    f"the context of {context} tokens has room for"
                )
            length *= 2

    def _literal(self, text: str) -> str:
        for token in self._special:
            while token in text:  # it may overlap itself
                if len(token) == 1:
                    raise kp.InvalidArgument(f"the text holds {token!r}, which is a special token")
                text = text.replace(token, token[0] + _MARK + token[1:])
        return text


def _matched_early(token: tokenizers.AddedToken) -> tokenizers.AddedToken:
    flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
    return tokenizers.AddedToken(token.content, normalized=False, **flags)
