"""A model's tokenizer, whichever kind of file it came from."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property

import tokenizers

import kernport as kp
from kernport_llm.arguments import ContextFull
from kernport_llm.text.chat import ChatTemplate, Messages, checked_messages
from kernport_llm.text.literal import Escaper
from kernport_llm.text.stops import Special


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
        #: The text of each token that `decode` leaves out, by its id.
        self.special = {
            id: Special(token.content)
            for id, token in engine.get_added_tokens_decoder().items()
            if token.special
        }
        self.chat_template = chat_template
        self._engine, self._prepare, self._escaper = engine, prepare, Escaper(engine)

    @property
    def bos_id(self) -> int | None:
        return self.start_ids[0] if self.start_ids else None

    def encode(
        self, text: str, add_special: bool = True, literal: bool = False, context: int | None = None
    ) -> list[int]:
        """With `literal`, the text of a special token stays text.

        With a `context`, text that is far too long for it is refused without being read through.
        """
        _check_text(text)
        if literal and self._escaper.is_needed(text):
            ids = self._encode(self._escaper.engine, self._escaper.escape(text), context)
        else:
            ids = self._encode(self._engine, text, context)
        return self.start_ids + ids if add_special else ids

    def encode_prompt(self, text: str, context: int | None = None) -> list[int]:
        """A text to be continued, which starts only once, even if it spells out its BOS token."""
        return self._started(self.encode(text, add_special=False, context=context))

    def encode_chat(self, messages: Messages, context: int | None = None) -> list[int]:
        """The prompt that asks for a reply. Only the template can put special tokens in it."""
        if self.chat_template is None:
            raise kp.Unsupported(f"this model has no chat template: {self.chat_advice}")
        texts = [_check_text(text) for each in checked_messages(messages) for text in each.values()]
        engine = self._engine
        if any(map(self._escaper.is_needed, texts)):
            engine, escape = self._escaper.engine, self._escaper.escape
            messages = [{key: escape(text) for key, text in each.items()} for each in messages]
        prompt = _check_text(self.chat_template.render(messages))
        return self._started(self._encode(engine, prompt, context))

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, less special tokens."""
        try:
            return str(self._engine.decode(list(ids)))
        except (TypeError, OverflowError) as error:
            raise kp.InvalidArgument(f"token ids are whole numbers from 0 up: {error}") from error

    def stream(
        self, ids: Iterable[int], continues: bool, wanted: Callable[[str], bool] = lambda _: False
    ) -> Iterator[str]:
        """Yield the text of `ids` as they arrive, holding back a character until it is whole.

        SentencePiece drops the space that starts a text, so say whether this `continues` one.
        A special token is left out, unless its text is `wanted`: then it comes as a `Special`.
        """
        # The library's DecodeStream would lose what it holds at the end, and raises on stray bytes.
        lead = self._letter if continues else []
        held: list[int] = []
        text = ""
        for id in ids:
            held.append(id)
            text = self._decode_after(lead, held)
            spelled = id in self.special and wanted(self.special[id])
            if text and (spelled or not text.endswith("\N{REPLACEMENT CHARACTER}")):
                yield text
                lead, held, text = held, [], ""
            if spelled:
                yield self.special[id]
        if text:
            yield text

    def _decode_after(self, lead: list[int], ids: list[int]) -> str:
        """How a token reads may depend on the one before it."""
        before, text = self.decode(lead), self.decode(lead + ids)
        if not text.startswith(before):  # A stray byte has spoiled the character before it.
            before, text = self.decode(self._letter), self.decode(self._letter + ids)
        return text[len(before) :]

    @cached_property
    def _letter(self) -> list[int]:
        """Stands in for the text before."""
        return self._encode(self._engine, "a")

    def _started(self, ids: list[int]) -> list[int]:
        """`ids` after `start_ids`, of which they may have some already."""
        start = self.start_ids
        had = max(count for count in range(len(start) + 1) if ids[:count] == start[:count])
        return start + ids[had:]

    def _encode(
        self, engine: tokenizers.Tokenizer, text: str, context: int | None = None
    ) -> list[int]:
        if context is not None:
            self._refuse_overlong(engine, text, context)
        with library_errors("the model's tokenizer fails on this text"):
            return list(engine.encode(self._prepare(text), add_special_tokens=False).ids)

    def _refuse_overlong(self, engine: tokenizers.Tokenizer, text: str, context: int) -> None:
        length = 32 * context
        while length < len(text):
            if len(self._encode(engine, text[:length])) > 2 * context:
                raise ContextFull(
                    f"the prompt has {len(text)} characters, which is far more than "
                    f"the context of {context} tokens has room for"
                )
            length *= 2


@contextmanager
def library_errors(what: str) -> Iterator[None]:
    """The library raises a bare `Exception`, or panics with a class that cannot be imported."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ not in ("Exception", "PanicException"):
            raise
        raise kp.FormatError(f"{what}: {error}") from error


def _check_text(text: str) -> str:
    if not isinstance(text, str):
        raise kp.DTypeError(f"expected text, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise kp.InvalidArgument(f"the text is not valid Unicode: {error}") from error
    return text
