"""The Blas interface. Each method's body is the NumPy fallback for its operation."""

from kernport.compute import NEW, quietly, store, working
from kernport.devices import Array
from kernport.weights import Weights

_WEIGHTS_AT_ONCE = 1 << 20  # A whole matrix in float32 could be eight times its stored size.


class Blas:
    """Matrix products. Methods have the contract that `Compute` states."""

    @quietly
    def linear(self, x: Array, w: Array | Weights, out: Array = NEW) -> Array:
        if not isinstance(w, Weights):
            return _product(x, w.T, out)
        x, step = working(x, out), max(1, _WEIGHTS_AT_ONCE // max(1, w.shape[1]))
        for start in range(0, w.shape[0], step):
            rows = slice(start, start + step)
            store(x @ w.decode(rows).T, out[..., rows])
        return out

    @quietly
    def gemm(self, a: Array, b: Array, out: Array = NEW) -> Array:
        return _product(a, b, out)

    @quietly
    def gemv(self, a: Array, x: Array, out: Array = NEW) -> Array:
        return _product(a, x, out)

    @quietly
    def dot(self, x: Array, y: Array, out: Array = NEW) -> Array:
        return _product(x, y, out)


def _product(a: Array, b: Array, out: Array) -> Array:
    return store(working(a, out) @ working(b, out), out)
