"""The Blas interface. Each method's body is the NumPy fallback for its operation."""

import numpy as np

from kernport.arguments import check_range
from kernport.compute import (
    NEW,
    euclidean_norm,
    finish,
    inner,
    matmul,
    precise,
    quietly,
    store,
    working,
)
from kernport.devices import Array
from kernport.expressions import Expression
from kernport.weights import Weights

_WEIGHTS_AT_ONCE = 1 << 20  # A whole matrix in float32 could be eight times its stored size.


class Blas:
    """Products of vectors and matrices. Methods have the contract that `Compute` states."""

    @quietly
    def dot(self, x: Array, y: Array, out: Array = NEW) -> Array:
        return store(inner(working(x, out), working(y, out)), out)

    @quietly
    def axpy(self, alpha: float, x: Array, y: Array, out: Array = NEW) -> Array:
        return _update(working(x, out), y, alpha, 1, out)

    @quietly
    def scal(self, alpha: float, x: Array, out: Array = NEW) -> Array:
        return _update(working(x, out), None, alpha, 0, out)

    @quietly
    def nrm2(self, x: Array, out: Array = NEW) -> Array:
        return store(euclidean_norm(working(x, out), 0)[0], out)

    @quietly
    def asum(self, x: Array, out: Array = NEW) -> Array:
        return store(abs(working(x, out)).sum(dtype=precise(out.dtype)), out)

    def iamax(self, x: Array, out: Array = NEW) -> Array:
        return store(
            abs(x.astype(np.longdouble if x.dtype.kind != "V" else np.float32)).argmax(), out
        )

    @quietly
    def gemv(
        self, a: Array, x: Array, y: Array | None, alpha: float, beta: float, out: Array = NEW
    ) -> Array:
        product = matmul(working(a, out), working(x, out)[:, None])[:, 0]
        return _update(product, y, alpha, beta, out)

    @quietly
    def ger(self, x: Array, y: Array, a: Array | None, alpha: float, out: Array = NEW) -> Array:
        return _update(np.outer(working(x, out), working(y, out)), a, alpha, 1, out)

    @quietly
    def gemm(
        self, a: Array, b: Array, c: Array | None, alpha: float, beta: float, out: Array = NEW
    ) -> Array:
        return _update(matmul(working(a, out), working(b, out)), c, alpha, beta, out)

    @quietly
    def linear(
        self,
        x: Array,
        w: Array | Weights,
        bias: Array | None = None,
        activation: Expression | None = None,
        residual: Array | None = None,
        out: Array = NEW,
    ) -> Array:
        x = working(x, out)
        product = _times(x, w) if isinstance(w, Weights) else matmul(x, working(w, out).T)
        return finish(product, bias, activation, residual, out)

    @quietly
    def shared_linear(self, x: Array, *weights: Weights, out: Array = NEW) -> Array:
        """`out` holds the results side by side."""
        return store(np.concatenate([_times(working(x, out), w) for w in weights], -1), out)

    @quietly
    def expert_linear(self, x: Array, choices: Array, *experts: Weights, out: Array = NEW) -> Array:
        check_range("choices", choices, range(len(experts)))
        for choice in np.unique(choices):
            out[choices == choice] = _times(working(x[choices == choice], out), experts[choice])
        return out


def _times(x: Array, w: Weights) -> Array:
    product = np.empty((*x.shape[:-1], w.shape[0]), x.dtype)
    step = max(1, _WEIGHTS_AT_ONCE // max(1, w.shape[1]))
    for start in range(0, w.shape[0], step):
        rows = w.decode(slice(start, start + step)).astype(x.dtype, copy=False)
        product[..., start : start + step] = matmul(x, rows.T)
    return product


def _update(product: Array, addend: Array | None, alpha: float, beta: float, out: Array) -> Array:
    result = product if alpha == 1 else alpha * product
    return store(result if addend is None else result + beta * working(addend, out), out)
