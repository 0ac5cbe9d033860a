"""Random tokenizer.json files, and random texts round their added tokens."""

import json
from functools import cache
from pydoc_data.topics import topics

import tokenizers
from tokenizers import (
    AddedToken,
    Regex,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
MOST_TOKENS = 480
FLAGS = "lstrip", "rstrip", "single_word", "normalized"

_CORPUS = topics["objects"][:3000] + " 2024 12345 café 你好\n\n    a  b\t" * 9
_SPECIAL = ["<unk>", "<s>", "</s>"]
_ADDED = [
    *["<|im_start|>", "<|im_end|>", "<|im_end|>\n", "<think>", "[INST]", "<Tool>", "<e\u0301>"],
    *["the", "ab", "abc", "b", "12", "  ", "    ", "\n\n", "\t", " x", "x ", "a b", "你", "é"],
    *["<é>", "x</w>", SPACE * 2, f"{SPACE}<PRE>", "<\uff5cend\u2581of\u2581sentence\uff5c>"],
]
_SPACES = [*[" "] * 9, "  ", "   ", "\n", "\n\n", "\r\n", "\t", "\xa0", "\u3000", "\x1c", SPACE]
_WORDS = [
    *["a", "b", "the", "The", "object", "x", "_", "-", "'s", "'LL", ".", "1", "2024", "12345"],
    *["<", ">", "<|", "|>", "s>", "<S>", "\uff1cs\uff1e", "<0x41>", "[PAD400]", "Ġ", "\0", "İ"],
    *["é", "e\u0301", "\u0301", "\ufb01", "你好", "🦙", "\ufffd", "\ufeff", "\ufdd0\ufdd1\ufdd2"],
]
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def random_text(rng, tokens):
    """Added `tokens`, whole or not, between spaces and words."""
    spoiled = [change(each) for each in tokens for change in (str.upper, lambda text: text[:-1])]
    kinds = rng.choices([tokens, _SPACES, _WORDS, spoiled], [6, 6, 6, 1], k=rng.randrange(9))
    return "".join(map(rng.choice, kinds))


def random_engine(rng):
    engine = rng.choice([_byte_level, _sentencepiece])(rng)
    if rng.random() < 0.3:
        steps = [rng.choice(_normalizers()), engine.normalizer]
        engine.normalizer = normalizers.Sequence([each for each in steps if each is not None])
    if rng.random() < 0.1:
        engine.decoder = rng.choice([None, decoders.WordPiece("t"), decoders.BPEDecoder()])
    add_random_tokens(rng, engine, _SPECIAL)
    framing = rng.choice(["<s> $A", "<s> $A", "$A </s>", "<s> $A </s>", "<s> <unk> $A"])
    special = [(token, engine.token_to_id(token)) for token in _SPECIAL]
    template = processors.TemplateProcessing(framing, special_tokens=special)
    engine.post_processor = rng.choice(
        [
            None,
            template,
            processors.ByteLevel(),
            processors.Sequence([processors.ByteLevel(), template]),
            processors.RobertaProcessing(special[2], special[1]),
        ]
    )
    return engine


def add_random_tokens(rng, engine, special):
    share, spellings = rng.choice([0, 0.2, 0.5]), {""}
    normalize = engine.normalizer.normalize_str if engine.normalizer else str
    for token in [*special, *rng.sample(_ADDED, rng.randrange(6))]:
        flags = {flag: rng.random() < share for flag in FLAGS}
        # The library never ends on an empty spelling, and picks by chance between equal ones.
        if (spelling := normalize(token)) in spellings:
            flags["normalized"] = False
        spellings.add(spelling)
        is_special = token in special or (len(token) > 4 and rng.random() < 0.6)
        engine.add_tokens([AddedToken(token, special=is_special, **flags)])


def _normalizers():
    return [
        *(normalizers.NFC(), normalizers.NFKC(), normalizers.NFD(), normalizers.Lowercase()),
        *(normalizers.Strip(left=True, right=False), normalizers.Strip(left=False, right=True)),
        *(normalizers.Replace("\xa0", " "), normalizers.Replace(Regex("\u3000+"), " ")),
        *(normalizers.Replace("\ufeff", ""), normalizers.Nmt(), normalizers.Sequence([])),
    ]


def _byte_level(rng):
    def split(pattern):
        return [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]

    plain = pre_tokenizers.ByteLevel(add_prefix_space=False)
    steps, whole_words = rng.choice(
        [
            ([plain], False),
            ([pre_tokenizers.Digits(individual_digits=True), plain], False),
            (split(_LLAMA3), True),
            (split(_LLAMA3), False),
            (split(_LLAMA3.replace("{1,3}", "")), False),
            ([pre_tokenizers.Split("_", "isolated"), plain], False),
            ([pre_tokenizers.ByteLevel(add_prefix_space=rng.random() < 0.5)], rng.random() < 0.5),
        ]
    )
    engine = tokenizers.Tokenizer(models.BPE(*_trained(True), ignore_merges=whole_words))
    engine.pre_tokenizer, engine.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return engine


def _sentencepiece(rng):
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    engine = tokenizers.Tokenizer(models.BPE(*_trained(False), **options))
    scheme = rng.choice(["always", "first", "never"])
    if rng.random() < 0.6:
        engine.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=rng.random() < 0.3)
    else:
        before = [normalizers.Prepend(SPACE)] * (scheme != "never")
        engine.normalizer = normalizers.Sequence([*before, normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    steps += [decoders.Strip(" ", left=1)] * (scheme != "never")
    metaspace = [decoders.ByteFallback(), decoders.Metaspace(SPACE, scheme)]
    engine.decoder = decoders.Sequence(rng.choice([steps, steps, metaspace]))
    return engine


@cache
def _trained(byte_level):
    """A vocabulary and its merges."""
    engine = tokenizers.Tokenizer(models.BPE())
    if byte_level:
        engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        engine.pre_tokenizer = pre_tokenizers.Metaspace()
        options = {"special_tokens": [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]}
    trainer = trainers.BpeTrainer(vocab_size=MOST_TOKENS - 20, show_progress=False, **options)
    engine.train_from_iterator([_CORPUS], trainer)
    model = json.loads(engine.to_str())["model"]
    return model["vocab"], [*map(tuple, model["merges"])]
