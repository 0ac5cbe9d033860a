"""Matrix products."""

import math
from collections.abc import Callable
from string import ascii_letters

import kernport as kp
from kernport import Array
from kernport.dtypes import is_float
from kernport_onnx.lowering.arrays import as_type
from kernport_onnx.lowering.registry import decline_if, lowers


def as_matrices(multiply: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """A product that takes vectors too, as `np.matmul` does."""
    if b.ndim == 1:
        return as_matrices(multiply, a, b[:, None])[..., 0]
    return multiply(a[None], b)[..., 0, :] if a.ndim == 1 else multiply(a, b)


@lowers("MatMul")
def matmul(a: Array, b: Array) -> Array:
    return as_type(as_matrices(kp.gemm, a, b), a.dtype)


@lowers("Gemm")
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
) -> Array:
    decline_if(not is_float(a.dtype) and (alpha, beta) != (1, 1))
    if a.ndim == 1:
        return gemm(a[None], b, c, alpha=alpha, beta=beta, transB=transB)[0]
    a, b = a.swapaxes(-1, -2) if transA else a, b.T if transB else b
    return as_type(kp.gemm(a, b, c, alpha, None if c is None else beta), a.dtype)


@lowers("Einsum")
def einsum(*inputs: Array, equation: str) -> Array:
    """The usual use: two operands with named axes, which make one stack of matrix products."""
    terms, arrow, result = equation.replace(" ", "").partition("->")
    if not terms:  # One number, which the reference does not take.
        return inputs[0].reshape(())
    decline_if(len(inputs) != 2 or not arrow or not set(terms) <= {*ascii_letters, ","})
    (left, right), (a, b) = terms.split(","), inputs
    sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
    decline_if(any(len(set(term)) < len(term) for term in (left, right, result)))
    decline_if(not set(left) ^ set(right) <= set(result))
    decline_if(a.shape != tuple(map(sizes.get, left)))

    stack = [axis for axis in result if axis in left and axis in right]
    rows = [axis for axis in left if axis not in right]
    columns = [axis for axis in right if axis not in left]
    inner = [axis for axis in left if axis not in result]

    def matrices(x: Array, term: str, *groups: list[str]) -> Array:
        x = x.transpose([term.index(axis) for group in (stack, *groups) for axis in group])
        merged = (math.prod(sizes[axis] for axis in group) for group in groups)
        return x.reshape(*x.shape[: len(stack)], *merged)

    order = stack + rows + columns
    y = matmul(matrices(a, left, rows, inner), matrices(b, right, inner, columns))
    return y.reshape([sizes[axis] for axis in order]).transpose([*map(order.index, result)])
