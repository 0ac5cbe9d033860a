"""Operators on strings, and on the numbers that stand for words. They are Python, in each run."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

import kernport as kp
from kernport import Array
from kernport.errors import unknown
from kernport_onnx.lowering.registry import lowers, need_values
from kernport_onnx.nodes import Node

_CASES: dict[str, Callable[[str], str]] = {"LOWER": str.lower, "UPPER": str.upper, "NONE": str}


@lowers("StringConcat", takes="tensors")
def concat(x: Array, y: Array) -> Array:
    return np.array(x + y, object)


@lowers("StringSplit", takes="tensors")
def split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    def parts_of(text: str) -> list[str]:
        parts = text.split(delimiter, maxsplit) if delimiter else text.strip().split(None, maxsplit)
        return parts if text else []

    rows = [*map(parts_of, x.flat)]
    width = max(map(len, rows), default=0)
    table = np.array([row + [""] * (width - len(row)) for row in rows], object)
    return table.reshape(*x.shape, width), np.array([*map(len, rows)], np.int64).reshape(x.shape)


def _compiled(node: Node) -> Any:
    """The spec asks for RE2, whose syntax and classes of characters are not Python's."""
    import re2  # type: ignore[import-untyped]

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(node.attributes.get("pattern", ""), options)
    except re2.error as error:
        raise kp.FormatError(f"its pattern is invalid: {error}") from None


@lowers("RegexFullMatch", takes="tensors", check=_compiled)
def match(x: Array, *, pattern: str = "", node: Node) -> Array:
    matches = map(_compiled(node).fullmatch, x.flat)
    return np.array([each is not None for each in matches], bool).reshape(x.shape)


@lowers("StringNormalizer", takes="tensors")
def normalize(
    x: Array,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Array:
    """Case is as Unicode has it, in any locale."""
    if x.shape[:-1] not in ((), (1,)) or x.ndim == 0:
        raise kp.ShapeError(f"its input must be one row, not of shape {x.shape}")
    key = _CASES["NONE" if is_case_sensitive else "LOWER"]
    dropped = set(map(key, stopwords))
    kept = [_CASES[case_change_action](word) for word in x.flat if key(word) not in dropped]
    return np.array(kept or [""], object).reshape(*x.shape[:-1], -1)


@lowers("TfIdfVectorizer", takes="tensors")
def count_ngrams(
    x: Array,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
    node: Node,
) -> Array:
    need_values()
    if mode not in (modes := ("TF", "IDF", "TFIDF")):
        raise kp.InvalidArgument(unknown("mode", mode, modes))
    if count_ngrams not in node.prepared:
        node.prepared[count_ngrams] = _places_in(pool_strings or pool_int64s, ngram_counts)
    places, lengths = node.prepared[count_ngrams], range(min_gram_length, max_gram_length + 1)
    y = np.zeros((*x.shape[:-1], max(ngram_indexes) + 1), np.float32)
    for row, words in zip(np.atleast_2d(y), np.atleast_2d(x).tolist(), strict=True):
        found = Counter(map(places.get, _ngrams(words, lengths, max_skip_count)))
        for at in found.keys() - {None}:
            weight = weights[at] if weights and mode != "TF" else 1
            row[ngram_indexes[at]] += weight * (1 if mode == "IDF" else found[at])
    return y


def _places_in(pool: Sequence[Any], starts: list[int]) -> dict[tuple[Any, ...], int]:
    """Each n-gram's number. The pool has the words of all the 1-grams, then of the 2-grams..."""
    ngrams = (
        tuple(pool[at : at + length])
        for length, (start, stop) in enumerate(pairwise([*starts, len(pool)]), 1)
        for at in range(start, stop, length)
    )
    return {ngram: at for at, ngram in enumerate(ngrams)}


def _ngrams(words: list[Any], lengths: range, most_skipped: int) -> Iterator[tuple[Any, ...]]:
    for length in lengths:
        for step in range(1, most_skipped + 2 if length > 1 else 2):
            yield from zip(*(words[at * step :] for at in range(length)), strict=False)
