"""A tokenizer as a list of tokens, which is how GGUF and SentencePiece files both describe one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers

import kernport as kp
from kernport_llm.text.chat import ChatTemplate
from kernport_llm.text.kinds import Kind
from kernport_llm.text.pre_tokenizers import PreTokenizer
from kernport_llm.text.tokenizer import Tokenizer

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece writes a space
# Stands for the space before a text until added tokens have been found. It ends in a character of
# a word, so that a `single_word` token does not turn up where the text had none.
_PREFIX = "\ufdd3\ufdd4\N{UNDERTIE}"

_LONGEST_PIECE = 512  # characters, which is as many as SentencePiece's trainer allows


_SPECIAL = Kind.UNKNOWN, Kind.CONTROL
_CUTTING = *_SPECIAL, Kind.ADDED


@dataclass
class Vocabulary:
    path: Path
    tokens: list[str]
    kinds: list[int]
    scores: list[float] = field(default_factory=list)  # the best are merged first,
    merges: list[Any] | None = None  # unless the pairs are listed
    words: PreTokenizer | None = None  # for byte-level BPE; SentencePiece has none
    space_before: str = "never"  # which texts get one: the "first", or those between tokens too
    flags: dict[str, set[str]] = field(default_factory=dict)  # of added tokens, such as rstrip
    start_ids: list[int] = field(default_factory=list)
    end_ids: list[int] = field(default_factory=list)
    template: str = ""
    template_tokens: Mapping[str, str] = field(default_factory=dict)  # bos_token and the like
    chat_advice: str = Tokenizer.chat_advice

    def put(self, id: int, token: str, kind: Kind) -> None:
        for gap in range(len(self.tokens), id + 1):
            self.tokens.append(f"[PAD{gap}]")
            self.kinds.append(Kind.UNUSED)
        self.tokens[id], self.kinds[id] = token, kind

    def build(self) -> Tokenizer:
        engine = self._sentencepiece() if self.words is None else self._byte_level(self.words)
        engine.add_tokens(self._added(Kind.SYMBOL, *_CUTTING))
        template = ChatTemplate(self.template, self.template_tokens) if self.template else None
        tokenizer = Tokenizer(engine, self.start_ids, template, self.end_ids, self._spacer())
        tokenizer.chat_advice = self.chat_advice
        return tokenizer

    def _byte_level(self, words: PreTokenizer) -> tokenizers.Tokenizer:
        engine = self._bpe(ignore_merges=words.whole_words)
        if words.composed:
            engine.normalizer = normalizers.NFC()
        engine.pre_tokenizer = words.cutter()
        engine.decoder = decoders.ByteLevel()
        return engine

    def _sentencepiece(self) -> tokenizers.Tokenizer:
        unknown = next(iter(self._of_kind(Kind.UNKNOWN)), None)
        engine = self._bpe(unk_token=unknown, fuse_unk=True, byte_fallback=True)
        engine.normalizer = normalizers.Sequence(
            [normalizers.Replace(space, SPACE) for space in (_PREFIX, " ")]
        )
        steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self.space_before != "never":
            steps.append(decoders.Strip(" ", left=1))
        engine.decoder = decoders.Sequence(steps)
        return engine

    def _bpe(self, **options: Any) -> tokenizers.Tokenizer:
        ids = {token: id for id, token in enumerate(self.tokens)}
        # The library panics, instead of raising, on some merges that make no token.
        for pair in self.merges or ():
            if not (len(pair) == 2 and pair[0] in ids and pair[1] in ids and "".join(pair) in ids):
                raise kp.FormatError(f"{self.path}: the merge {pair} is not in the vocabulary")
        merges = self._merges_by_score() if self.merges is None else self.merges
        return tokenizers.Tokenizer(models.BPE(ids, merges, **options))

    def _merges_by_score(self) -> list[tuple[str, str]]:
        scores = self.scores
        if len(set(scores)) <= 1:  # there are none, but ids come in the order of merging
            scores = [-id for id in range(len(self.tokens))]
        pieces = {
            token: score
            for token, score, kind in zip(self.tokens, scores, self.kinds, strict=False)
            if kind == Kind.NORMAL and len(token) <= _LONGEST_PIECE
        }
        # SentencePiece joins the neighbours whose union scores best, and of equals the leftmost,
        # which is the one whose left part has already grown. As a list of merges, that is this.
        ranked = sorted(
            (-score, -cut, piece[:cut], piece[cut:])
            for piece, score in pieces.items()
            for cut in range(len(piece) - 1, 0, -1)  # so that they come all but sorted
            if piece[:cut] in pieces and piece[cut:] in pieces
        )
        return [merge[2:] for merge in ranked]

    def _spacer(self) -> Callable[[str], str]:
        """What puts SentencePiece's space before a text. The library would after each symbol."""
        if self.space_before == "never":
            return str
        # This cuts a text just where the engine will, and gives 0 for each part between tokens.
        cutter = tokenizers.Tokenizer(models.WordLevel({"": 0}, ""))
        cutter.add_tokens(self._added(*_CUTTING))

        def spaced(text: str) -> str:
            parts = cutter.encode(text)
            starts = [at for id, (at, _) in zip(parts.ids, parts.offsets, strict=True) if id == 0]
            if self.space_before == "first":  # This scheme does not add a second space.
                starts = [at for at in starts if at == 0 and text[0] not in (" ", SPACE)]
            return _PREFIX.join(text[start:end] for start, end in pairwise([0, *starts, len(text)]))

        return spaced

    def _added(self, *kinds: int) -> list[AddedToken]:
        return [
            AddedToken(
                token,
                special=kind in _SPECIAL,
                normalized=kind == Kind.SYMBOL,
                **dict.fromkeys(self.flags.get(token, ()), True),
            )
            for token, kind in self._of_kind(*kinds).items()
        ]

    def _of_kind(self, *kinds: int) -> dict[str, int]:
        pairs = zip(self.tokens, self.kinds, strict=True)
        return {token: kind for token, kind in pairs if kind in kinds and token}
