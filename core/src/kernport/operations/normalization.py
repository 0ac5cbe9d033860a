"""Operations that rescale along one axis. The result has the dtype of x."""

from typing import Any

from kernport.arguments import as_array, as_axis, as_finite
from kernport.devices import Array
from kernport.dispatch import dispatch
from kernport.dtypes import floating
from kernport.errors import InvalidArgument, ShapeError
from kernport.shortcuts import operation


@operation
def softmax(x: Any, axis: int = -1, out: Array | None = None) -> Array:
    """exp(x), divided by its sum along an axis."""
    return _normalize("softmax", x, {}, None, axis, out)


@operation
def log_softmax(x: Any, axis: int = -1, out: Array | None = None) -> Array:
    """log(softmax(x)), without its underflow."""
    return _normalize("log_softmax", x, {}, None, axis, out)


@operation
def rms_norm(
    x: Any, weight: Any = None, eps: float = 1e-5, axis: int = -1, out: Array | None = None
) -> Array:
    """x / sqrt(mean(x²) + eps) * weight."""
    return _normalize("rms_norm", x, {"weight": weight}, as_finite("eps", eps), axis, out)


@operation
def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    axis: int = -1,
    out: Array | None = None,
) -> Array:
    """(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias."""
    vectors = {"weight": weight, "bias": bias}
    return _normalize("layer_norm", x, vectors, as_finite("eps", eps), axis, out)


@operation
def l2_norm(x: Any, eps: float = 1e-12, axis: int = -1, out: Array | None = None) -> Array:
    """x scaled to length 1: x / max(sqrt(sum(x²)), eps)."""
    return _normalize("l2_norm", x, {}, as_finite("eps", eps), axis, out)


def _normalize(
    name: str, x: Any, vectors: dict[str, Any], eps: float | None, axis: int, out: Array | None
) -> Array:
    x = as_array("x", x)
    axis, arguments = as_axis(axis, x.shape), [x]
    for key, vector in vectors.items():
        if vector is not None and (vector := as_array(key, vector)).shape != (x.shape[axis],):
            raise ShapeError(f"{key} has shape {vector.shape}, but x needs {(x.shape[axis],)}")
        arguments.append(vector)
    if eps is not None:
        if eps < 0:
            raise InvalidArgument(f"eps must not be negative, but is {eps}")
        arguments.append(eps)
    return dispatch(name, (*arguments, axis), x.shape, floating(x.dtype), out)
