"""What the predictors share: their rows of features, and what becomes of their scores."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import kernport as kp
from kernport import Array
from kernport.errors import unknown
from kernport.primitives import apply

#: A predictor takes so many rows at once that its largest temporary has about this many elements.
_BLOCK = 1 << 18


def in_blocks(function: Callable[[Array], Array], x: Array, width: int) -> Array:
    """A function of rows of features, in float64, that needs `width` elements for each row."""
    if x.ndim not in (1, 2):
        raise kp.ShapeError(f"its input must be one row or a matrix, not of shape {x.shape}")
    rows, step = np.atleast_2d(x), max(_BLOCK // max(width, 1), 1)
    starts = range(0, max(len(rows), 1), step)
    return np.concatenate([function(rows[at : at + step].astype(float)) for at in starts])


def class_labels(numbers: Sequence[int], names: Sequence[str]) -> Array:
    if bool(numbers) == bool(names):
        raise kp.FormatError("it needs class labels, either as numbers or as text")
    return np.array(names, object) if names else np.array(numbers, np.int64)


def with_opposite(score: Array, is_probability: bool) -> Array:
    """A column of scores for the second of two classes, after one for the first."""
    return np.hstack([1 - score if is_probability else -score, score])


def _softmax(scores: Array, counts: Any = True) -> Array:
    scores = np.where(counts, scores, -np.inf)
    powers = np.exp(scores - scores.max(1, keepdims=True))
    return np.where(counts, powers / powers.sum(1, keepdims=True), 0)


def _probit(p: float) -> float:
    from statistics import NormalDist

    return NormalDist().inv_cdf(p) if 0 < p < 1 else {0.0: -np.inf, 1.0: np.inf}.get(p, np.nan)


#: In the order by which TreeEnsemble numbers them.
TRANSFORMS: dict[str, Callable[[Array], Array]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": _softmax,
    "LOGISTIC": lambda scores: apply("sigmoid", scores),
    "SOFTMAX_ZERO": lambda scores: _softmax(scores, ~(abs(scores) <= 1e-7)),
    "PROBIT": np.vectorize(_probit, [float]),
}


def transformed(scores: Array, transform: str, dtype: Any = np.float32) -> Array:
    if transform not in TRANSFORMS:
        raise kp.InvalidArgument(unknown("post_transform", transform, TRANSFORMS))
    return TRANSFORMS[transform](scores).astype(dtype)
