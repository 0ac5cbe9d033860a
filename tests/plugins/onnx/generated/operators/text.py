"""Operators on strings, and on the numbers that stand for words."""

import numpy as np

from tests.plugins.onnx.generated import generates
from tests.plugins.onnx.generated.drawing import WORDS


@generates("StringConcat")
def concat(draw):
    shape = draw.shape(most_rank=3)
    return draw.node(*(draw.array(draw.broadcastable(shape), object) for _ in range(2)))


@generates("StringSplit")
def split(draw):
    return draw.node(
        draw.array(draw.shape(most_rank=3), object),
        delimiter=draw.choice([None, "", " ", ",", ",,", "a"]),
        maxsplit=draw.maybe(draw.integer(0, 3), 0.5),
        outputs=2,
    )


@generates("RegexFullMatch")
def match(draw):
    patterns = [
        "",
        "a",
        "a|b",
        ".*b.*",
        r"\w+",
        r"[^a]*",
        r"-?\d+(\.\d+)?",
        "(?i)the",
        r"\s.*",
        ".",
    ]
    patterns += [r"\pL+", "[[:alpha:]]+", r"\W", r"(?P<word>a).*\z", r"\Qa,b\E.*", r"^a$", r".\b"]
    return draw.node(draw.array(draw.shape(most_rank=3), object), pattern=draw.choice(patterns))


@generates("StringNormalizer")
def normalize(draw):
    x = draw.array((1,) * draw.integer(0, 1) + (draw.size(),), object)
    return draw.node(
        x,
        case_change_action=draw.choice([None, "NONE", "LOWER", "UPPER"]),
        is_case_sensitive=draw.flag(),
        stopwords=draw.maybe([draw.choice(WORDS) for _ in range(draw.integer(1, 9))]),
        locale="C.UTF-8",
    )


@generates("TfIdfVectorizer")
def count_ngrams(draw):
    dtype, rng = draw.dtype(), draw.varying(0)
    words = np.array(["a", "b", "é"], object) if dtype.hasobject else np.array([2, 3, 7])
    grams = [np.unique(rng.integers(0, 3, (rng.integers(5), n)), axis=0) for n in (1, 2, 3)]
    grams = grams[: draw.integer(1, 3)]
    pool, count = words[np.concatenate([each.ravel() for each in grams])], sum(map(len, grams))
    shortest = draw.integer(1, len(grams))
    x = words[draw.integers((*draw.shape(most_rank=1), draw.size(0, 9)), 0, 2)].astype(dtype)
    return draw.node(
        x,
        mode=draw.choice(["TF", "IDF", "TFIDF"]),
        min_gram_length=shortest,
        max_gram_length=draw.integer(shortest, len(grams)),
        max_skip_count=draw.integer(0, 3),
        ngram_counts=np.cumsum([0, *(each.size for each in grams[:-1])]),
        ngram_indexes=rng.permutation(count + draw.integer(0, 1))[:count],
        weights=draw.maybe(rng.uniform(0, 2, count)),
        **{"pool_strings" if dtype.hasobject else "pool_int64s": pool},
    )
