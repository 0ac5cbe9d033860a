"""Operations that rescale along one axis."""

from typing import Any

from kernport.arguments import as_array, as_axis, as_finite, check_axes
from kernport.devices import Array
from kernport.dispatch import dispatch
from kernport.dtypes import floating
from kernport.errors import InvalidArgument, ShapeError


def softmax(x: Any, axis: int = -1, out: Array | None = None) -> Array:
    """exp(x), divided by its sum along an axis."""
    x = as_array("x", x)
    return dispatch("softmax", (x, as_axis(axis, x.shape)), x.shape, floating(x.dtype), out)


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-5, out: Array | None = None) -> Array:
    """x / sqrt(mean(x²) + eps) * weight, along the last axis. The result has the dtype of x."""
    x, eps = as_array("x", x), as_finite("eps", eps)
    check_axes("x", x, "...", "width")
    if eps < 0:
        raise InvalidArgument(f"eps must not be negative, but is {eps}")
    if weight is not None and (weight := as_array("weight", weight)).shape != x.shape[-1:]:
        raise ShapeError(f"weight has shape {weight.shape}, but x needs {x.shape[-1:]}")
    return dispatch("rms_norm", (x, weight, eps), x.shape, floating(x.dtype), out)
