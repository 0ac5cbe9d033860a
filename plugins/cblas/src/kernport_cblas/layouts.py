"""NumPy's strides as the increments and leading dimensions of CBLAS. What has none is copied."""

import numpy as np

from kernport import Array

ROW_MAJOR, AS_IT_IS, TRANSPOSED = 101, 111, 112
INT_MAX = 2**31 - 1


def as_vector(x: Array) -> tuple[Array, int]:
    """The array and its increment. Some routines do nothing for one that is not positive."""
    return (x, step) if (step := _step(x, 0)) else (x.copy(), 1)


def as_matrix(a: Array) -> tuple[int, Array, int]:
    """Whether it is stored transposed, the array, and the distance between its stored rows."""
    for flag, stored in (AS_IT_IS, a), (TRANSPOSED, a.T):
        rows, columns = stored.shape
        distance = _step(stored, 0) if rows > 1 else columns
        if distance >= columns and (columns == 1 or _step(stored, 1) == 1):
            return flag, a, distance
    return AS_IT_IS, np.ascontiguousarray(a), a.shape[1]


def _step(x: Array, axis: int) -> int:
    """A stride in elements, or 0 if it is negative, not whole, or reaches past a C int."""
    step, rest = divmod(x.strides[axis], x.itemsize)
    return int(step) if rest == 0 and 0 < step * x.shape[axis] <= INT_MAX else 0
