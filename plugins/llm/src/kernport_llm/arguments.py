"""Checks on what callers pass in."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray

import kernport as kp

TokenIds = Sequence[int] | NDArray[np.integer]


class ContextFull(kp.InvalidArgument):
    """A prompt leaves no room in the model's context."""


def whole_number(name: str, value: object, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise kp.InvalidArgument(f"{name} must be a whole number from {least} up, not {value!r}")
    return int(value)


def real_number(name: str, value: object, least: float, most: float) -> float:
    if not (isinstance(value, Real) and math.isfinite(value) and least <= float(value) <= most):
        span = f"from {least} up" if most == math.inf else f"from {least} to {most}"
        raise kp.InvalidArgument(f"{name} must be a number {span}, not {value!r}")
    return float(value)


def stop_strings(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    strings = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not (isinstance(strings, Sequence) and all(isinstance(s, str) and s for s in strings)):
        raise kp.InvalidArgument(f"stop must be text or a list of texts, none empty, not {stop!r}")
    return tuple(strings)


def token_ids(ids: TokenIds, vocabulary: int) -> NDArray[np.int32]:
    """A private copy of `ids`, each of them a row of the model's embedding."""
    if isinstance(ids, str):
        raise kp.DTypeError("expected token ids, not text: call tokenize first")
    try:
        array = np.asarray(ids)
    except ValueError as error:
        raise kp.ShapeError("token ids must be one flat sequence") from error
    if array.ndim != 1:
        raise kp.ShapeError(f"token ids must be one flat sequence, not of shape {array.shape}")
    if array.size == 0:
        raise kp.InvalidArgument("the prompt is empty")
    if not np.issubdtype(array.dtype, np.integer):
        raise kp.DTypeError(f"token ids must be integers, not {array.dtype}")
    strays = array[(array < 0) | (array >= vocabulary)]
    if strays.size:
        raise kp.OutOfRange(f"token id {strays[0]} is not in the vocabulary of {vocabulary}")
    return array.astype(np.int32)
