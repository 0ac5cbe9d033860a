"""Keeping the text of a special token as text, next to special tokens that are meant."""

import re
from functools import cached_property

import tokenizers
from tokenizers import AddedToken, normalizers

import kernport as kp

# The library looks for special tokens first and normalizes afterwards. So their text stays text if
# it is broken up by a mark that the normalizer takes out. Unicode keeps these three for such uses.
_MARK = "\ufdd0\ufdd1\ufdd2"

# Many fine-tuned models leave the tokens that frame a turn unmarked.
_LOOKS_SPECIAL = re.compile(r"<\|.+\|>|<\uff5c.+\uff5c>|</?s>|<(start|end)_of_turn>")


class Escaper:
    def __init__(self, engine: tokenizers.Tokenizer) -> None:
        self._original, self._added = engine, engine.get_added_tokens_decoder()
        self._special = {
            each.content: each
            for each in self._added.values()
            if each.special or _LOOKS_SPECIAL.fullmatch(each.content)
        }

    def is_needed(self, text: str) -> bool:
        """Whether the original engine might find a special token in `text`."""
        if any(token in text for token in self._special):
            return True
        late = [token for token, flags in self._special.items() if flags.normalized]
        if not late or (normalizer := self._original.normalizer) is None:
            return False
        # A space that it puts before a token, it may put anywhere that another token ends.
        spellings = (normalizer.normalize_str(token).lstrip(" \u2581") for token in late)
        return any(map(normalizer.normalize_str(text).__contains__, spellings))

    def escape(self, text: str) -> str:
        text = text.replace(_MARK, _broken(_MARK))
        for token in self._special:
            while token in text:  # it may overlap itself
                if len(token) == 1:
                    raise kp.InvalidArgument(f"the text holds {token!r}, which is a special token")
                text = text.replace(token, _broken(token))
        return text

    @cached_property
    def engine(self) -> tokenizers.Tokenizer:
        """For escaped text alone, as it differs from the original round `normalized` tokens."""
        original = self._original
        engine = tokenizers.Tokenizer(original.model)  # which they share
        steps = [normalizers.Replace(_MARK, ""), original.normalizer]
        engine.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        engine.pre_tokenizer = original.pre_tokenizer
        added = (self._added[id] for id in sorted(self._added))
        engine.add_tokens(
            [_matched_early(each) if each.content in self._special else each for each in added]
        )
        return engine


def _broken(token: str) -> str:
    return token[0] + _MARK + token[1:]


def _matched_early(token: AddedToken) -> AddedToken:
    flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
    return AddedToken(token.content, normalized=False, **flags)
