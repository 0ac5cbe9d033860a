"""Rebuilding a model's tokenizer from GGUF metadata."""

from dataclasses import replace
from typing import Any

import kernport as kp
from kernport_llm.files.settings import Settings
from kernport_llm.text import end_tokens, publishers
from kernport_llm.text.from_json import named_tokens, parse_engine, tokenizer_from_engine
from kernport_llm.text.kinds import Kind
from kernport_llm.text.pre_tokenizers import PRE_TOKENIZERS
from kernport_llm.text.tokenizer import Tokenizer
from kernport_llm.text.vocabulary import Vocabulary

#: GGUF's key for a whole tokenizer.json, and the prefix of what we keep of the files beside it.
JSON_KEY, OWN_PREFIX = "tokenizer.huggingface.json", "tokenizer.kernport."

# GGUF's name for each role that a chat template may ask for.
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


def tokenizer_from_gguf(metadata: Settings) -> Tokenizer:
    own = metadata.under(OWN_PREFIX)
    if "add_bos_token" not in own:
        return _from_lists(metadata)
    engine = parse_engine(metadata.text(JSON_KEY), metadata.path)
    template = metadata.text("tokenizer.chat_template", "")
    return tokenizer_from_engine(engine, own, template, named_tokens(own))


def _from_lists(metadata: Settings) -> Tokenizer:
    settings = metadata.under("tokenizer.ggml.")
    if settings.text("model", "none") in ("none", "no_vocab"):
        raise kp.Unsupported(f"{settings.path} has no tokenizer, so the model works only by ids")
    settings.require("model", "gpt2", "llama")
    for switch in ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"):
        settings.require(switch, False)
    settings.require("precompiled_charsmap", [])

    tokens = settings.list_of("tokens", str)
    kinds = _for_each_token(settings, "token_type", int, tokens)
    vocabulary = Vocabulary(settings.path, tokens, kinds)
    if settings.get("model") == "llama":
        _read_sentencepiece(settings, vocabulary)
    else:
        _read_byte_level(settings, vocabulary)
    for id in end_tokens.by_name(metadata):
        if kinds[id] in (Kind.NORMAL, Kind.SYMBOL):  # A template could not write it otherwise.
            kinds[id] = Kind.CONTROL

    family, name = metadata.text("general.architecture", ""), metadata.text("general.name", "")
    words = vocabulary.words
    usual = {"bos": 1, "eos": 2} if words is None else {}
    ids = {
        role: settings.checked(
            f"{role}_token_id",
            usual.get(role),
            "in the vocabulary",
            lambda id: type(id) is int and 0 <= id < len(tokens),
        )
        for role in ("bos", "eos")
        if role in usual or f"{role}_token_id" in settings
    }
    add_bos = family != "baichuan" if words is None else words.add_bos
    if settings.flag("add_bos_token", add_bos) and "bos" in ids:
        vocabulary.start_ids = [ids["bos"]]
    for role in ("unknown", "padding"):  # Converters leave nonsense here, as few models use them.
        if type(id := settings.get(f"{role}_token_id")) is int and 0 <= id < len(tokens):
            ids[role] = id
    vocabulary.template = metadata.text("tokenizer.chat_template", "")
    vocabulary.template_tokens = {_ROLES[role]: tokens[id] for role, id in ids.items()}

    if "glm" in family:
        publishers.complete_glm(vocabulary, name)
    elif family == "baichuan":
        names = name + metadata.text("general.finetune", "") + metadata.path.name
        publishers.complete_baichuan(vocabulary, chat="chat" in names.lower())
        vocabulary.chat_advice = (
            'only its name tells Baichuan\'s chat model from the base model, so put "chat" in '
            "the file's name if it is the one, and use generate if not"
        )
    elif family == "phi3" and words is None:
        publishers.complete_phi3(vocabulary)
    return vocabulary.build()


def _read_byte_level(settings: Settings, vocabulary: Vocabulary) -> None:
    if settings.text("pre", "default") == "default":
        raise kp.Unsupported(f"{settings.path} names no pre-tokenizer: convert the model again")
    settings.require("pre", *PRE_TOKENIZERS)
    settings.require("add_space_prefix", False)
    settings.require("metaspace.prepend_scheme", "never")
    words = PRE_TOKENIZERS[settings.text("pre")]
    vocabulary.words = replace(words, composed=settings.flag("normalizer.nfc", words.composed))
    vocabulary.merges = [tuple(merge.split(" ")) for merge in settings.list_of("merges", str)]


def _read_sentencepiece(settings: Settings, vocabulary: Vocabulary) -> None:
    settings.require("normalizer.nfc", False)
    settings.require("metaspace.prepend_scheme", "always", "first", "never")
    if settings.flag("add_space_prefix", True):
        vocabulary.space_before = settings.text("metaspace.prepend_scheme", "always")
    vocabulary.scores = _for_each_token(settings, "scores", float, vocabulary.tokens)
    # Converters call a SentencePiece model's own symbols normal, but only they precede its bytes.
    kinds, scores = vocabulary.kinds, vocabulary.scores
    for id in range(kinds.index(Kind.BYTE) if Kind.BYTE in kinds and any(scores) else 0):
        if kinds[id] == Kind.NORMAL and scores[id] == 0:
            kinds[id] = Kind.SYMBOL


def _for_each_token(settings: Settings, key: str, kind: type, tokens: list[str]) -> list[Any]:
    values = settings.list_of(key, kind)
    if len(values) != len(tokens):
        raise kp.FormatError(
            f"{settings.path}: {key} has {len(values)} entries for {len(tokens)} tokens"
        )
    return values
