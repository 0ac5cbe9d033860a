"""A folder's tokenizer.json as GGUF's keys.

GGUF's lists of tokens and merges cannot say all that it can, so the file holds it whole as well.
kernport reads that, and other programs the lists, which must cut ordinary text just as it does.
"""

import json
import logging
import re
from pathlib import Path
from typing import Any

import tokenizers

import kernport as kp
from kernport_llm.checkpoint import Checkpoint
from kernport_llm.files.settings import Settings
from kernport_llm.text.from_folder import read_engine, read_named_tokens
from kernport_llm.text.from_gguf import JSON_KEY, OWN_PREFIX, tokenizer_from_gguf
from kernport_llm.text.kinds import Kind
from kernport_llm.text.pre_tokenizers import PRE_TOKENIZERS
from kernport_llm.text.tokenizer import Tokenizer
from kernport_llm.text.vocabulary import SPACE

_ACCENT = "e\N{COMBINING ACUTE ACCENT}"
# Text that each of the known ways to cut words cuts differently.
_SAMPLE = (
    "It's 1234567 o'Clock, WE'LL see\n\n  camelCase(x)/\n\ttwo         spaces 3.14 "
    f"{_ACCENT} caf\xe9 \u4e2d\u6587 \U0001f642!\r\n"
)


def tokenizer_keys(folder: Path, checkpoint: Checkpoint, general: dict[str, Any]) -> dict[str, Any]:
    if not (path := folder / "tokenizer.json").is_file():
        raise kp.Unsupported(f"{folder} has no {path.name}, from which to make GGUF's vocabulary")
    tokenizer, engine = checkpoint.build_tokenizer(), read_engine(folder)
    document = json.loads(whole := engine.to_str())  # in today's layout, whatever the file's age
    named = read_named_tokens(folder)
    bos, eos = (engine.token_to_id(named.get(f"{role}_token", "")) for role in ("bos", "eos"))
    rows = range(checkpoint.config.vocabulary)
    ends = [id for id in checkpoint.end_ids | tokenizer.end_ids if id in rows]
    ends.sort(key=lambda id: (id != eos, id))

    lists = _lists(path, engine, document["model"], len(rows))
    start = tokenizer.bos_id if tokenizer.start_ids else bos
    roles = [("bos", start), *zip(("eos", "eot", "eom"), ends, strict=False)]
    lists |= {f"{role}_token_id": id for role, id in roles if id is not None and id in rows}
    lists["add_bos_token"] = len(tokenizer.start_ids) == 1
    keys = {f"tokenizer.ggml.{key}": value for key, value in lists.items()}
    added = [each["content"] for each in document["added_tokens"]]
    _compare(path, tokenizer, tokenizer_from_gguf(Settings(path, general | keys)), added)

    own = named | {"add_bos_token": bool(tokenizer.start_ids), "end_token_ids": ends}
    keys |= {JSON_KEY: whole} | {OWN_PREFIX + key: value for key, value in own.items()}
    if tokenizer.chat_template:
        keys["tokenizer.chat_template"] = tokenizer.chat_template.source
    return keys


def _lists(
    path: Path, engine: tokenizers.Tokenizer, model: dict[str, Any], count: int
) -> dict[str, Any]:
    if model["type"] != "BPE":
        raise kp.Unsupported(f"{path}: a {model['type']} tokenizer cannot be written as GGUF")
    tokens, kinds = _tokens(engine, model, count)
    if model["byte_fallback"]:
        keys = _sentencepiece(model, tokens, kinds) | _spacing(engine)
    else:
        merges = [" ".join(pair) for pair in model["merges"]]
        keys = {"model": "gpt2", "pre": _pre_tokenizer(path, engine, model), "merges": merges}
        normalized = engine.normalizer.normalize_str(_ACCENT) if engine.normalizer else _ACCENT
        if (composed := normalized != _ACCENT) != PRE_TOKENIZERS[keys["pre"]].composed:
            keys["normalizer.nfc"] = composed
    return keys | {"tokens": tokens, "token_type": [*map(int, kinds)]}


def _compare(path: Path, whole: Tokenizer, from_lists: Tokenizer, added: list[str]) -> None:
    """Hold what other programs will make of the file to what kernport will."""

    def differs(text: str) -> bool:
        return from_lists.encode(text, add_special=False) != whole.encode(text, add_special=False)

    if differs(_SAMPLE):
        raise kp.Unsupported(f"{path} cuts text in a way that a GGUF file cannot record")
    if from_lists.start_ids != whole.start_ids:
        logging.getLogger("kernport").warning(
            "%s starts each text with the ids %s, which kernport will do too, but programs that "
            "read only GGUF's own vocabulary, such as llama.cpp, will not",
            path,
            whole.start_ids,
        )
    if text := next(filter(differs, (f"a {token} a{token}a" for token in added)), None):
        logging.getLogger("kernport").warning(
            "kernport will cut text as %s does, but programs that read only GGUF's own "
            "vocabulary, such as llama.cpp, may get other ids round added tokens, as in %r",
            path,
            text,
        )


def _tokens(
    engine: tokenizers.Tokenizer, model: dict[str, Any], count: int
) -> tuple[list[str], list[Kind]]:
    """One for each row of the embedding."""
    entries = {id: (token, Kind.NORMAL) for token, id in model["vocab"].items()}
    for id, added in engine.get_added_tokens_decoder().items():
        entries[id] = added.content, Kind.CONTROL if added.special else Kind.ADDED
    rows = [entries.get(id, (f"[PAD{id}]", Kind.UNUSED)) for id in range(count)]
    return [token for token, _ in rows], [kind for _, kind in rows]


def _sentencepiece(model: dict[str, Any], tokens: list[str], kinds: list[Kind]) -> dict[str, Any]:
    """This corrects `kinds`, as tokenizer.json marks neither bytes nor the unknown token."""
    for id, token in enumerate(tokens):
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            kinds[id] = Kind.BYTE
        elif token == model["unk_token"]:
            kinds[id] = Kind.UNKNOWN
        elif kinds[id] == Kind.ADDED and SPACE in token:  # Only merging can reach it from text.
            kinds[id] = Kind.NORMAL
    # The better a piece's score, the earlier it is merged.
    merges = model["merges"]
    ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(merges)])}
    return {"model": "llama", "scores": [-1.0 - ranks.get(token, len(merges)) for token in tokens]}


def _spacing(engine: tokenizers.Tokenizer) -> dict[str, Any]:
    """Whether a space goes before a text, and whether also before one that follows a token."""
    probe = tokenizers.Tokenizer(engine.model)
    probe.normalizer, probe.pre_tokenizer = engine.normalizer, engine.pre_tokenizer
    probe.add_special_tokens(["<cut>"])  # The engine's own may have flags that get in the way.
    first, later = (SPACE in "".join(probe.encode(text).tokens) for text in ("a", "<cut>a"))
    scheme = {"metaspace.prepend_scheme": "first"} if first and not later else {}
    return {"add_space_prefix": first} | scheme


def _pre_tokenizer(path: Path, engine: tokenizers.Tokenizer, model: dict[str, Any]) -> str:
    """GGUF has only a name for how words are cut: find one that cuts them as the engine does."""
    words = engine.pre_tokenizer and engine.pre_tokenizer.pre_tokenize_str(_SAMPLE)
    for name, style in PRE_TOKENIZERS.items():
        same_words = style.cutter().pre_tokenize_str(_SAMPLE) == words
        if same_words and style.whole_words == model["ignore_merges"]:
            return name
    raise kp.Unsupported(f"{path} cuts words in a way that has no known name in GGUF")
