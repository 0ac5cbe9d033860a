"""A folder's tokenizer.json as GGUF's keys, which must then cut text just as it does."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers

import kernport as kp
from kernport_llm.checkpoint import Checkpoint
from kernport_llm.files.settings import Settings
from kernport_llm.text.from_gguf import tokenizer_from_gguf
from kernport_llm.text.kinds import Kind
from kernport_llm.text.pre_tokenizers import PRE_TOKENIZERS
from kernport_llm.text.vocabulary import SPACE

# Text that each of the known ways to cut words cuts differently.
_SAMPLE = (
    "It's 1234567 o'Clock, WE'LL see\n\n  camelCase(x)/\n\ttwo         spaces 3.14 "
    "e\N{COMBINING ACUTE ACCENT} caf\xe9 \u4e2d\u6587 \U0001f642!\r\n"
)


def tokenizer_keys(folder: Path, checkpoint: Checkpoint, general: dict[str, Any]) -> dict[str, Any]:
    if not (path := folder / "tokenizer.json").is_file():
        raise kp.Unsupported(f"{folder} has no {path.name}, from which to make GGUF's vocabulary")
    tokenizer = checkpoint.build_tokenizer()
    engine = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
    model = json.loads(engine.to_str())["model"]  # in today's layout, whatever the file's age
    if model["type"] != "BPE":
        raise kp.Unsupported(f"{path}: a {model['type']} tokenizer cannot be written as GGUF")

    tokens, kinds = _tokens(engine, model, checkpoint.config.vocabulary)
    special = tokens[kinds.index(Kind.CONTROL)] if Kind.CONTROL in kinds else ""
    if model["byte_fallback"]:
        keys = _sentencepiece(model, tokens, kinds) | _spacing(engine, special)
    else:
        merges = [" ".join(pair) for pair in model["merges"]]
        keys = {"model": "gpt2", "pre": _pre_tokenizer(path, engine, model), "merges": merges}
    keys |= {"tokens": tokens, "token_type": [*map(int, kinds)]}

    named = Settings.from_json(folder / "tokenizer_config.json", optional=True)
    bos, eos = (engine.token_to_id(named.token(f"{role}_token")) for role in ("bos", "eos"))
    ends = sorted(checkpoint.end_ids | tokenizer.end_ids, key=lambda id: id != eos)
    start = tokenizer.bos_id if tokenizer.start_ids else bos
    roles = [("bos", start), *zip(("eos", "eot", "eom"), ends, strict=False)]
    keys |= {
        f"{role}_token_id": id for role, id in roles if id is not None and 0 <= id < len(tokens)
    }
    keys["add_bos_token"] = len(tokenizer.start_ids) == 1

    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    if tokenizer.chat_template:
        keys["tokenizer.chat_template"] = tokenizer.chat_template.source
    written, sample = tokenizer_from_gguf(Settings(path, general | keys)), f"{_SAMPLE}{special}a"
    if written.encode(sample) != tokenizer.encode(sample):
        raise kp.Unsupported(f"{path} cuts text in a way that a GGUF file cannot record")
    return keys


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


def _spacing(engine: tokenizers.Tokenizer, special: str) -> dict[str, Any]:
    """Whether a space goes before a text, and whether also before one that follows a token."""
    first, later = (
        SPACE in "".join(engine.encode(text, add_special_tokens=False).tokens)
        for text in ("a", f"{special}a")
    )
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
