"""A tokenizer.json, in a folder or inside a GGUF file. The tokenizers library runs it as it is."""

from collections.abc import Mapping
from pathlib import Path

import tokenizers
from tokenizers import models

import kernport as kp
from kernport_llm.files.settings import Settings
from kernport_llm.text.chat import ChatTemplate
from kernport_llm.text.tokenizer import Tokenizer, library_errors


def parse_engine(text: str, path: Path) -> tokenizers.Tokenizer:
    with library_errors(f"{path} has no tokenizer that can be read"):
        engine: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(text)
    for token in engine.get_added_tokens_decoder().values() if engine.normalizer else ():
        # The library would find such a token for ever, until memory ran out.
        if token.normalized and not engine.normalizer.normalize_str(token.content):
            raise kp.FormatError(f"{path}: the token {token.content!r} is normalized to nothing")
    engine.no_padding()
    engine.no_truncation()
    return engine


def named_tokens(*sources: Settings) -> dict[str, str]:
    """The text of bos_token and the like, each from the first source that has it."""
    keys = "bos_token", "eos_token", "unk_token", "pad_token"
    return {key: token for each in sources[::-1] for key in keys if (token := each.token(key))}


def tokenizer_from_engine(
    engine: tokenizers.Tokenizer, settings: Settings, template: str, named: Mapping[str, str]
) -> Tokenizer:
    """What starts every text is up to `settings`, or else to the engine's post-processor."""

    def ids(role: str) -> list[int]:
        id = engine.token_to_id(named[role]) if role in named else None
        return [] if id is None else [id]

    usual = _start_ids(engine)
    start = (usual or ids("bos_token")) if settings.flag("add_bos_token", bool(usual)) else []
    chat = ChatTemplate(template, named) if template else None
    return Tokenizer(engine, start, chat, ids("eos_token"))


def _start_ids(engine: tokenizers.Tokenizer) -> list[int]:
    """The ids that the post-processor puts before a text."""
    probe = tokenizers.Tokenizer(models.WordLevel({"text": 0}, "text"))
    probe.post_processor = engine.post_processor
    framed = probe.encode("text")
    at = [*framed.special_tokens_mask, 0].index(0)
    return list(framed.ids[:at])
