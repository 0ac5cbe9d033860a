"""The tokenizer in a folder that transformers saved."""

from itertools import takewhile
from pathlib import Path

import tokenizers

import kernport as kp
from kernport_llm.files.settings import Settings
from kernport_llm.text import publishers
from kernport_llm.text.chat import ChatTemplate
from kernport_llm.text.kinds import Kind
from kernport_llm.text.older_files import read_glm4_ranks, read_sentencepiece
from kernport_llm.text.tokenizer import Tokenizer
from kernport_llm.text.vocabulary import Vocabulary

_MOST_ADDED = 1 << 20  # ids beyond the vocabulary's last


def tokenizer_from_folder(folder: Path) -> Tokenizer:
    try:
        settings = Settings.from_json(folder / "tokenizer_config.json", optional=True)
        legacy = Settings.from_json(folder / "special_tokens_map.json", optional=True)
        keys = "bos_token", "eos_token", "unk_token", "pad_token"
        named = {key: token for key in keys if (token := settings.token(key) or legacy.token(key))}
        template = _chat_template(folder, settings)
        if (path := folder / "tokenizer.json").is_file():
            return _from_json(path, settings, template, named)
        if (path := folder / "tokenizer.model").is_file():
            return _from_model(path, settings, template, named)
    except kp.KernportError:
        raise
    except OSError as error:
        raise kp.FileError(f"cannot read the tokenizer in {folder}: {error}") from error
    raise kp.Unsupported(
        f"{folder} has no tokenizer.json or tokenizer.model, so the model works only by ids"
    )


def _from_json(path: Path, settings: Settings, template: str, named: dict[str, str]) -> Tokenizer:
    text = _read_text(path)
    try:
        engine = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        raise kp.FormatError(f"{path} is not a tokenizer that can be read: {error}") from error
    engine.no_padding()
    engine.no_truncation()

    # What starts every sequence goes by the settings, or else by the engine's own habit.
    sample = engine.encode("a")
    start = sample.ids[: len([*takewhile(bool, sample.special_tokens_mask)])]
    if not settings.flag("add_bos_token", bool(start)):
        start = []
    elif not start and (bos := engine.token_to_id(named.get("bos_token", ""))) is not None:
        start = [bos]
    eos = engine.token_to_id(named.get("eos_token", ""))
    chat = ChatTemplate(template, named) if template else None
    return Tokenizer(engine, start, chat, [] if eos is None else [eos])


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

    added, swallowing = settings.section("added_tokens_decoder"), set()
    for key in added:
        if not (key.isdecimal() and len(key) < 10 and (id := int(key)) < most):
            raise kp.FormatError(f"{settings.path}: {key!r} is not a token id")
        token, flags = added.token(key), added.section(key)
        if vocabulary.kinds[id : id + 1] not in ([Kind.UNKNOWN], [Kind.CONTROL]):
            vocabulary.put(id, token, Kind.CONTROL if flags.flag("special", False) else Kind.ADDED)
        if flags.flag("rstrip", False):
            swallowing.add(token)
    vocabulary.swallows_space = swallowing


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
