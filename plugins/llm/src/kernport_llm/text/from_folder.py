"""The tokenizer in a folder that transformers saved."""

from pathlib import Path

import tokenizers

import kernport as kp
from kernport_llm.files.settings import Settings
from kernport_llm.text.chat import ChatTemplate
from kernport_llm.text.tokenizer import Tokenizer


def tokenizer_from_folder(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise kp.Unsupported(f"{folder} has no tokenizer.json, so the model works only by ids")
    try:
        engine = tokenizers.Tokenizer.from_str(_read_text(path))
    except Exception as error:  # the library raises nothing more specific
        raise kp.FormatError(f"{path} is not a tokenizer that can be read: {error}") from error
    engine.no_padding()
    engine.no_truncation()

    settings = Settings.from_json(folder / "tokenizer_config.json", optional=True)
    legacy = Settings.from_json(folder / "special_tokens_map.json", optional=True)
    bos, eos = (settings.token(key) or legacy.token(key) for key in ("bos_token", "eos_token"))
    source = _chat_template(folder, settings)
    return Tokenizer(
        engine, _bos_id(engine, settings, bos), ChatTemplate(source, bos, eos) if source else None
    )


def _bos_id(engine: tokenizers.Tokenizer, settings: Settings, bos: str) -> int | None:
    """The token that starts every sequence, by the settings or else by the engine's own habit."""
    sample = engine.encode("a")
    habit: int | None = sample.ids[0] if sample.special_tokens_mask[:1] == [1] else None
    if not settings.flag("add_bos_token", habit is not None):
        return None
    return engine.token_to_id(bos) if habit is None else habit


def _chat_template(folder: Path, settings: Settings) -> str:
    if (path := folder / "chat_template.jinja").is_file():
        try:
            return _read_text(path)
        except UnicodeDecodeError as error:
            raise kp.FormatError(f"{path} is not UTF-8 text: {error}") from error
    if isinstance(settings.get("chat_template"), list):
        for entry in settings.list_of("chat_template", dict):
            if entry.get("name") == "default":
                return Settings(settings.path, entry).text("template")
        return ""
    return settings.text("chat_template", "")


def _read_text(path: Path) -> str:
    return path.read_text("utf-8-sig")
