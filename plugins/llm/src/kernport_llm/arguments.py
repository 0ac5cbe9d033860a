"""Checks on what callers pass in."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

import kernport as kp

TokenIds = Sequence[int] | NDArray[np.integer]


def whole_number(name: str, value: object, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise kp.InvalidArgument(f"{name} must be a whole number from {least} up, not {value!r}")
    return int(value)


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
