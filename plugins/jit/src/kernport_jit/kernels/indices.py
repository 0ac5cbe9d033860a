"""Indices of either width through one kernel, which then need not be compiled for each."""

import numpy as np

import kernport as kp
from kernport_jit.language import Array, Value, i64, u32, where


def as_words(indices: kp.Array) -> kp.Array:
    """int32 or int64 values, with one more axis that runs over their 32-bit words."""
    return indices[..., None].view(np.int32)


def read_index(indices: Array, which: Value) -> Value:
    words, count = indices.row(which), indices.shape[-1]
    top = words[count - 1].to(i64)
    return where(count == 1, top, top << 32 | words.view(u32)[0].to(i64))
