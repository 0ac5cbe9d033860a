"""`Weights` over constant matrices, which keep only their packed form in memory."""

import math
import mmap
from contextvars import Context
from functools import partial
from itertools import accumulate

import numpy as np
from numpy.lib.array_utils import byte_bounds

import kernport as kp
from kernport import Array
from kernport.ownership import bases, frozen

FORMATS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "int8": "i8"}

_SLAB_BYTES = 8 << 20


def weights_of(*matrices: Array) -> kp.Weights:
    """Constant matrices of one dtype and any strides, one below another.

    Further axes, such as a filter's, count as one. The rows are gathered only while a backend
    packs them, and the pages of a mapped file are given back as they are read.
    """
    shape = sum(map(len, matrices)), math.prod(matrices[0].shape[1:])
    format = FORMATS[matrices[0].dtype.name]
    return kp.Weights(format, shape, partial(_rows, *matrices), partial(_release, *matrices))


def _rows(*matrices: Array) -> Array:
    first = matrices[0]
    if len(matrices) == 1 and first.flags.c_contiguous and first.flags.aligned:
        return first
    rows = np.empty((sum(map(len, matrices)), *first.shape[1:]), first.dtype)
    for matrix, stop in zip(matrices, accumulate(map(len, matrices)), strict=True):
        # In a context of its own, so that it runs now and is no part of a trace or a recording.
        Context().run(_move, matrix, rows[stop - len(matrix) : stop])
    return frozen(rows)


def _move(source: Array, destination: Array) -> None:
    """In slabs that lie together in the source."""
    axis = int(np.argmax(np.abs(source.strides)))
    step = 64 * max(1, _SLAB_BYTES * source.shape[axis] // source.nbytes // 64)
    for start in range(0, source.shape[axis], step):
        slab = (*[slice(None)] * axis, slice(start, start + step))
        kp.copy(source[slab], out=destination[slab])
        _release(source[slab])


def _release(*matrices: Array) -> None:
    """The bytes stay readable: a page that is touched again comes back from the file."""
    for matrix in matrices:
        *_, file = bases(matrix)
        if isinstance(file, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            whole = np.frombuffer(file, np.uint8)
            if not whole.flags.writeable:
                start, stop = (each - whole.ctypes.data for each in byte_bounds(matrix))
                start -= start % mmap.PAGESIZE
                file.madvise(mmap.MADV_DONTNEED, start, stop - start)
