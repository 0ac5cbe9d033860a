"""How byte-level tokenizers cut text into words. A GGUF file gives only a name for it."""

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers

_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s+(?!\S)|\s+"

_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"


def _words(digits: int) -> str:
    """Runs of letters, and numbers of up to so many digits."""
    return rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+|" + _rest(digits, r"\r\n")


def _cased_words(digits: int, ending: str = "") -> str:
    """The same, but a capital after a small letter starts a word."""
    words = (f"{_LEAD}{case}{ending}|" for case in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*"))
    return "".join(words) + _rest(digits, r"\r\n/")


def _rest(digits: int, trailing: str) -> str:
    return rf"\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[{trailing}]*|\s*[\r\n]+|{_SPACES}"


@dataclass(frozen=True)
class PreTokenizer:
    splits: tuple[str, ...]  # patterns that cut the text, one after another
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    composed: bool = False  # the text is brought to Unicode's NFC first
    add_bos: bool = False  # unless the file says

    def cutter(self) -> pre_tokenizers.Sequence:
        return pre_tokenizers.Sequence(
            [
                *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.splits),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )


PRE_TOKENIZERS = {
    name: style
    for names, style in {
        "gpt-2 phi-2": PreTokenizer((_GPT2,)),
        "smollm starcoder refact": PreTokenizer((r"\p{N}", _GPT2)),
        "llama-bpe llama-v3 llama3": PreTokenizer((_words(3),), whole_words=True, add_bos=True),
        "chatglm-bpe glm4 smaug-bpe": PreTokenizer((_words(3),), whole_words=True),
        "dbrx": PreTokenizer((_words(3),)),
        "qwen2 deepseek-r1-qwen": PreTokenizer((_words(1),), composed=True),
        "tekken": PreTokenizer((_cased_words(1),), whole_words=True, add_bos=True),
        "gpt-4o": PreTokenizer((_cased_words(3, f"(?i:{_ENDINGS})?"),)),
    }.items()
    for name in names.split()
}
