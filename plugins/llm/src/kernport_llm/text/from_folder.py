"""The tokenizer in a folder that transformers saved."""

from collections.abc import Iterator
from pathlib import Path

import tokenizers
from tokenizers import AddedToken

import kernport as kp
from kernport_llm.files.settings import Settings
from kernport_llm.text import publishers
from kernport_llm.text.from_json import named_tokens, parse_engine, tokenizer_from_engine
from kernport_llm.text.kinds import Kind
from kernport_llm.text.older_files import read_glm4_ranks, read_sentencepiece
from kernport_llm.text.tokenizer import Tokenizer
from kernport_llm.text.vocabulary import Vocabulary

_MOST_ADDED = 1 << 20  # ids beyond the vocabulary's last
_FLAGS = "lstrip", "rstrip", "single_word"


def tokenizer_from_folder(folder: Path) -> Tokenizer:
    try:
        settings = Settings.from_json(folder / "tokenizer_config.json", optional=True)
        named, template = read_named_tokens(folder), _chat_template(folder, settings)
        if (folder / "tokenizer.json").is_file():
            return tokenizer_from_engine(read_engine(folder), settings, template, named)
        if (path := folder / "tokenizer.model").is_file():
            return _from_model(path, settings, template, named)
    except kp.KernportError:
        raise
    except OSError as error:
        raise kp.FileError(f"cannot read the tokenizer in {folder}: {error}") from error
    raise kp.Unsupported(
        f"{folder} has no tokenizer.json or tokenizer.model, so the model works only by ids"
    )


def read_named_tokens(folder: Path) -> dict[str, str]:
    names = "tokenizer_config.json", "special_tokens_map.json"
    return named_tokens(*(Settings.from_json(folder / name, optional=True) for name in names))


def read_engine(folder: Path) -> tokenizers.Tokenizer:
    """tokenizer.json, and the tokens that only tokenizer_config.json puts after its last."""
    path = folder / "tokenizer.json"
    engine = parse_engine(_read_text(path), path)
    settings = Settings.from_json(folder / "tokenizer_config.json", optional=True)
    for id, token in sorted(_added_tokens(settings), key=lambda pair: pair[0]):
        if engine.token_to_id(token.content) is None and id == engine.get_vocab_size():
            engine.add_tokens([token])
    return engine


def _from_model(path: Path, settings: Settings, template: str, named: dict[str, str]) -> Tokenizer:
    config = Settings.from_json(path.with_name("config.json"), optional=True)
    family = config.text("model_type", "")
    if settings.get("tokenizer_class") == "ChatGLM4Tokenizer":
        vocabulary = read_glm4_ranks(path)
    else:
        vocabulary = read_sentencepiece(path)
        named = {"bos_token": "<s>", "eos_token": "</s>"} | named
        if family == "chatglm":
            publishers.add_chatglm_tokens(vocabulary, len(vocabulary.tokens))
        if vocabulary.space_before != "never" and not settings.flag("legacy", True):
            vocabulary.space_before = "first"
        if not settings.flag("add_prefix_space", True):
            vocabulary.space_before = "never"
    _add_tokens(vocabulary, settings, named)

    bos = named.get("bos_token", "")
    if settings.flag("add_bos_token", family != "baichuan") and bos in vocabulary.tokens:
        vocabulary.start_ids = [vocabulary.tokens.index(bos)]
    if (eos := named.get("eos_token")) in vocabulary.tokens:
        vocabulary.end_ids = [vocabulary.tokens.index(eos)]
    vocabulary.template, vocabulary.template_tokens = template, named
    if family == "chatglm":
        names = settings.text("name_or_path", ""), config.text("_name_or_path", "")
        publishers.complete_glm(vocabulary, " ".join(names))
    elif family == "baichuan":
        generation = Settings.from_json(path.with_name("generation_config.json"), optional=True)
        publishers.complete_baichuan(vocabulary, chat="user_token_id" in generation)
    return vocabulary.build()


def _add_tokens(vocabulary: Vocabulary, settings: Settings, named: dict[str, str]) -> None:
    """Put in the tokens that transformers keeps beside a tokenizer.model."""
    most = len(vocabulary.tokens) + _MOST_ADDED
    older = Settings.from_json(vocabulary.path.with_name("added_tokens.json"), optional=True)
    for token in older:
        id = older.checked(token, None, "a token id", lambda id: type(id) is int and 0 <= id < most)
        vocabulary.put(id, token, Kind.CONTROL if token in named.values() else Kind.ADDED)

    for id, added in _added_tokens(settings):
        if id >= most:
            raise kp.FormatError(f"{settings.path}: '{id}' is not a token id")
        if vocabulary.kinds[id : id + 1] not in ([Kind.UNKNOWN], [Kind.CONTROL]):
            vocabulary.put(id, added.content, Kind.CONTROL if added.special else Kind.ADDED)
        vocabulary.flags[added.content] = {name for name in _FLAGS if getattr(added, name)}


def _added_tokens(settings: Settings) -> Iterator[tuple[int, AddedToken]]:
    added = settings.section("added_tokens_decoder")
    for key in added:
        if not (key.isdecimal() and len(key) < 10):
            raise kp.FormatError(f"{settings.path}: {key!r} is not a token id")
        entry = added.section(key)
        flags = {name: entry.flag(name, False) for name in (*_FLAGS, "special")}
        normalized = entry.flag("normalized", not flags["special"])
        yield int(key), AddedToken(added.token(key), normalized=normalized, **flags)


def _chat_template(folder: Path, settings: Settings) -> str:
    if (path := folder / "chat_template.jinja").is_file():
        return _read_text(path)
    if isinstance(settings.get("chat_template"), list):
        for entry in settings.list_of("chat_template", dict):
            if entry.get("name") == "default":
                return Settings(settings.path, entry).text("template")
        return ""
    return settings.text("chat_template", "")


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise kp.FormatError(f"{path} is not UTF-8 text: {error}") from error
