"""Matrix products. Narrow floats are summed in float32, which a float32 `out` keeps."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from kernport.arguments import (
    as_array,
    as_indices,
    as_number,
    as_shaped,
    broadcast,
    check_axes,
    check_broadcasts,
)
from kernport.devices import Array
from kernport.dispatch import dispatch
from kernport.dtypes import FLOAT32, DType, floating, promote, scaled
from kernport.errors import DTypeError, InvalidArgument, ShapeError
from kernport.expressions import Expression
from kernport.operations.arithmetic import as_activation
from kernport.shortcuts import operation
from kernport.views import Shape
from kernport.weights import Weights


@operation
def linear(
    x: Any,
    w: Any,
    bias: Any = None,
    activation: str | Expression | None = None,
    residual: Any = None,
    out: Array | None = None,
) -> Array:
    """`activation(x @ w.T + bias) + residual` in one pass, where w is a matrix or `Weights`.

    With `Weights` the result has the dtype of x, and against block-quantized ones a backend may
    round x to int8 with one scale to 32 values. int8 against "i8" weights sums exactly, to int32.
    The activation is "relu", "sigmoid", "tanh", "softplus", "silu", "gelu", "gelu_tanh", or an
    `Expression` of one input.
    """
    x, w = _input_and_matrices("linear", x, w)
    shape, dtype = (*x.shape[:-1], w.shape[0]), _linear_dtype(x, w)
    bias, residual = as_shaped("bias", bias, shape[-1:]), as_shaped("residual", residual, shape)
    if bias is not None or activation is not None or residual is not None:
        dtype = FLOAT32 if dtype == np.int32 and isinstance(w, Weights) else floating(dtype)
    arguments = x, w, bias, as_activation(activation), residual
    return dispatch("linear", arguments, shape, dtype, out, updatable=(residual,))


@operation
def shared_linear(x: Any, *weights: Weights) -> tuple[Array, ...]:
    """`linear(x, w)` for each of several `Weights`, which share the work of preparing x.

    The results are views of one array, side by side.
    """
    x, *_ = _input_and_matrices("shared_linear", x, *_all_weights(weights))
    edges = [0, *accumulate(w.shape[0] for w in weights)]
    shape = (*x.shape[:-1], edges[-1])
    joined = dispatch("shared_linear", (x, *weights), shape, floating(x.dtype), None)
    return tuple(joined[..., start:stop] for start, stop in pairwise(edges))


@operation
def expert_linear(x: Any, choices: Any, *experts: Weights, out: Array | None = None) -> Array:
    """`linear(x[i], experts[choices[i]])` for each row of x, as in a mixture of experts."""
    x, first, *_ = _input_and_matrices("expert_linear", x, *_all_weights(experts))
    if len({(w.format, w.shape) for w in experts}) > 1:
        raise ShapeError("the experts must all have one shape and one format")
    choices = as_indices("choices", choices, range(len(experts)))
    if choices.shape != x.shape[:-1]:
        raise ShapeError(f"choices has shape {choices.shape}, but x needs {x.shape[:-1]}")
    shape = (*x.shape[:-1], first.shape[0])
    return dispatch("expert_linear", (x, choices, *experts), shape, floating(x.dtype), out)


@operation
def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    alpha: float = 1,
    beta: float | None = None,
    out: Array | None = None,
) -> Array:
    """`alpha * a @ b + beta * c` for matrices, or for stacks of them that broadcast.

    beta is 1 if only c is given, and c is `out` if only beta is. With beta 0, c is not read.
    8-bit integers give int32.
    """
    a, b = as_array("a", a), as_array("b", b)
    check_axes("a", a, "...", "rows", "inner")
    check_axes("b", b, "...", "inner", "columns")
    _check_inner("gemm", a, b, b.shape[-2])
    shape = (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return _update("gemm", a, b, c, alpha, beta, shape, out)


@operation
def gemv(
    a: Any,
    x: Any,
    y: Any = None,
    alpha: float = 1,
    beta: float | None = None,
    out: Array | None = None,
) -> Array:
    """`alpha * a @ x + beta * y` for a matrix and vectors, with the defaults of `gemm`."""
    a, x = as_array("a", a), as_array("x", x)
    check_axes("a", a, "rows", "columns")
    check_axes("x", x, "columns")
    _check_inner("gemv", a, x, x.shape[0])
    return _update("gemv", a, x, y, alpha, beta, a.shape[:1], out)


@operation
def ger(x: Any, y: Any, a: Any = None, alpha: float = 1, out: Array | None = None) -> Array:
    """`alpha * outer(x, y) + a`."""
    x, y, alpha = as_array("x", x), as_array("y", y), as_number("alpha", alpha)
    check_axes("x", x, "rows")
    check_axes("y", y, "columns")
    shape, dtype = (*x.shape, *y.shape), promote(x.dtype, y.dtype)
    if a is not None:
        check_broadcasts("a", (a := as_array("a", a)).shape, shape)
        dtype = promote(dtype, a.dtype)
    return dispatch("ger", (x, y, a, alpha), shape, scaled(dtype, alpha), out, updatable=(a,))


def _update(
    name: str, a: Array, b: Array, c: Any, alpha: Any, beta: Any, shape: Shape, out: Any
) -> Array:
    alpha = as_number("alpha", alpha)
    beta = int(c is not None) if beta is None else as_number("beta", beta)
    if beta and c is None and (c := out) is None:
        raise InvalidArgument("beta needs an array to scale: pass one, or pass out")
    dtype = promote(a.dtype, b.dtype)
    if a.dtype.kind in "iu" and b.dtype.kind in "iu" and a.dtype.itemsize == b.dtype.itemsize == 1:
        dtype = np.dtype(np.int32)
    if (c := as_array("the addend", c) if beta else None) is not None:
        check_broadcasts("the addend", c.shape, shape)
        dtype = promote(dtype, c.dtype)
    dtype = scaled(scaled(dtype, alpha), beta)
    return dispatch(name, (a, b, c, alpha, beta), shape, dtype, out, updatable=(c,))


def _all_weights(matrices: tuple[Any, ...]) -> tuple[Weights, ...]:
    if not matrices or not all(isinstance(each, Weights) for each in matrices):
        raise DTypeError("the matrices must be one or more Weights, as `quantize` makes them")
    return matrices


def _input_and_matrices(name: str, x: Any, *matrices: Any) -> list[Any]:
    checked = [x := as_array("x", x)]
    check_axes("x", x, "...", "inputs")
    for w in matrices:
        checked.append(w := w if isinstance(w, Weights) else as_array("w", w))
        check_axes("w", w, "outputs", "inputs")
        _check_inner(name, x, w, w.shape[1])
    return checked


def _linear_dtype(x: Array, w: Array | Weights) -> DType:
    if not isinstance(w, Weights):
        return promote(x.dtype, w.dtype)
    return np.dtype(np.int32) if w.format == "i8" and x.dtype == np.int8 else floating(x.dtype)


def _check_inner(name: str, left: Array, right: Array, inner: int) -> None:
    if left.shape[-1] != inner:
        raise ShapeError(
            f"{name} cannot multiply shapes {left.shape} and {right.shape}: "
            f"{left.shape[-1]} is not {inner}"
        )
