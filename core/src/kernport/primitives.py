"""What each primitive of an elementwise expression means, in NumPy."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Primitive(NamedTuple):
    arity: int
    function: Callable[..., Any]


def _in_float64(function: Callable[[Any], Any]) -> Primitive:
    """A function that NumPy lacks. Its formula would lose digits in a narrower precision."""

    def rounded(x: Any) -> Any:
        dtype = np.result_type(np.asarray(x).dtype, np.float16)
        return np.asarray(function(np.asarray(x, np.result_type(dtype, np.float64))), dtype)

    return Primitive(1, rounded)


def _sigmoid(x: Any) -> Any:
    small = np.exp(-abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


_erf, _erfc = (np.vectorize(each, [np.float64]) for each in (math.erf, math.erfc))

COMPARISONS = "less", "less_equal", "greater", "greater_equal", "equal", "not_equal"

_FROM_NUMPY = """
    add subtract multiply divide power minimum maximum negative absolute reciprocal sqrt exp log
    rint floor sin cos tanh less less_equal greater greater_equal equal not_equal
"""

PRIMITIVES = {
    **{name: Primitive(getattr(np, name).nin, getattr(np, name)) for name in _FROM_NUMPY.split()},
    "where": Primitive(3, np.where),
    "erf": _in_float64(_erf),
    "sigmoid": _in_float64(_sigmoid),
    "softplus": _in_float64(lambda x: np.logaddexp(x, 0)),
    "silu": _in_float64(lambda x: x * _sigmoid(x)),
    "gelu": _in_float64(lambda x: x * (_erfc(-x / math.sqrt(2)) / 2)),
    "gelu_tanh": _in_float64(
        lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    ),
}


def apply(name: str, *operands: Any) -> Any:
    return PRIMITIVES[name].function(*operands)


def weak(constant: float) -> float:
    """A constant as the Python number that changes the dtype of an array least."""
    return (
        int(constant)
        if repr(constant).removesuffix(".0").isdecimal() and constant < 128
        else constant
    )
