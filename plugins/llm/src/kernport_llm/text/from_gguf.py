"""Rebuilding a model's tokenizer from GGUF metadata."""

from dataclasses import dataclass
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

import kernport as kp
from kernport_llm.files.gguf import TokenType
from kernport_llm.files.settings import Settings
from kernport_llm.text.chat import ChatTemplate
from kernport_llm.text.tokenizer import Tokenizer

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece writes a space

_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class _ByteLevel:
    """What a GGUF file leaves to the name of its pre-tokenizer."""

    splits: tuple[str, ...]  # patterns that cut the text, one after another
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    add_bos: bool = False  # unless the file says


_LLAMA3 = _ByteLevel((_LLAMA3_WORDS,), whole_words=True, add_bos=True)
_PRE_TOKENIZERS = {
    "gpt-2": _ByteLevel((_GPT2_WORDS,)),
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "smollm": _ByteLevel((r"\p{N}", _GPT2_WORDS)),
}


def tokenizer_from_gguf(metadata: Settings) -> Tokenizer:
    settings = metadata.under("tokenizer.ggml.")
    if settings.text("model", "none") in ("none", "no_vocab"):
        raise kp.Unsupported(f"{settings.path} has no tokenizer, so the model works only by ids")
    settings.require("model", "gpt2", "llama")
    settings.require("remove_extra_whitespaces", False)
    settings.require("precompiled_charsmap", [])
    tokens = settings.list_of("tokens", str)
    types = _for_each_token(settings, "token_type", int, tokens)

    if settings.get("model") == "llama":
        engine = _sentencepiece(settings, tokens, types)
        add_bos, usual_bos, usual_eos = True, 1, 2
    else:
        if "pre" not in settings:
            raise kp.Unsupported(f"{settings.path} names no pre-tokenizer: convert the model again")
        settings.require("pre", *_PRE_TOKENIZERS)
        settings.require("add_space_prefix", False)
        style = _PRE_TOKENIZERS[settings.text("pre")]
        engine = _byte_level(settings, tokens, style)
        add_bos, usual_bos, usual_eos = style.add_bos, None, None

    engine.add_tokens(
        [
            AddedToken(token, special=kind != TokenType.USER_DEFINED, normalized=False)
            for token, kind in zip(tokens, types, strict=True)
            if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )

    def special(role: str, usual: int | None) -> tuple[int | None, str]:
        key = f"{role}_token_id"
        if usual is None and key not in settings:
            return None, ""
        id = settings.checked(
            key, usual, "in the vocabulary", lambda id: type(id) is int and 0 <= id < len(tokens)
        )
        return id, tokens[id]

    (bos_id, bos), (_, eos) = special("bos", usual_bos), special("eos", usual_eos)
    source = metadata.text("tokenizer.chat_template", "")
    return Tokenizer(
        engine,
        bos_id if settings.flag("add_bos_token", add_bos) else None,
        ChatTemplate(source, bos, eos) if source else None,
    )


def _byte_level(settings: Settings, tokens: list[str], style: _ByteLevel) -> tokenizers.Tokenizer:
    merges = [tuple(merge.split(" ")) for merge in settings.list_of("merges", str)]
    engine = _bpe(settings, tokens, merges, ignore_merges=style.whole_words)
    engine.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in style.splits),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    engine.decoder = decoders.ByteLevel()
    return engine


def _sentencepiece(settings: Settings, tokens: list[str], types: list[int]) -> tokenizers.Tokenizer:
    scores = _for_each_token(settings, "scores", float, tokens)
    if len(set(scores)) == 1:  # the converter had none, but ids come in the order of merging
        scores = [-id for id in range(len(tokens))]
    pieces = {
        token: score
        for token, score, kind in zip(tokens, scores, types, strict=True)
        if kind == TokenType.NORMAL
    }
    # SentencePiece joins the neighbours whose union scores best, and of equals the leftmost, which
    # is the one whose left part has already grown. As a list of merges, that is this order.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    merges.sort(key=lambda pair: (-pieces[pair[0] + pair[1]], -len(pair[0])))

    unknown = tokens[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
    engine = _bpe(settings, tokens, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    prefix = _SPACE if settings.flag("add_space_prefix", True) else ""
    engine.normalizer = normalizers.Sequence(
        [normalizers.Prepend(prefix), normalizers.Replace(" ", _SPACE)]
    )
    engine.decoder = decoders.Sequence(
        [
            decoders.Replace(_SPACE, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=len(prefix)),
        ]
    )
    return engine


def _bpe(
    settings: Settings, tokens: list[str], merges: list[Any], **options: Any
) -> tokenizers.Tokenizer:
    vocabulary = {token: id for id, token in enumerate(tokens)}
    # The library panics, instead of raising, on some merges that make no token.
    for merge in merges:
        if len(merge) != 2 or not vocabulary.keys() >= {*merge, "".join(merge)}:
            raise kp.FormatError(f"{settings.path}: the merge {merge} is not in the vocabulary")
    return tokenizers.Tokenizer(models.BPE(vocabulary, merges, **options))


def _for_each_token(settings: Settings, key: str, kind: type, tokens: list[str]) -> list[Any]:
    values = settings.list_of(key, kind)
    if len(values) != len(tokens):
        raise kp.FormatError(
            f"{settings.path}: {key} has {len(values)} entries for {len(tokens)} tokens"
        )
    return values
