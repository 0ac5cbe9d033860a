"""The Blas interface in float32 and float64, by CBLAS routines."""

import math
import os
from functools import cached_property
from typing import Any

import numpy as np

import kernport as kp
from kernport import NEW, Array
from kernport_cblas.layouts import AS_IT_IS, INT_MAX, ROW_MAJOR, as_matrix, as_vector
from kernport_cblas.library import TYPES, Library, find_library

_ALPHA_AT = {"axpy": 0, "scal": 0, "gemv": 3, "ger": 3, "gemm": 3}


class Cblas(kp.Backend):
    # Used only where it is named: NumPy has a tuned BLAS, and the system's may be slower.
    name, priority = "cblas", -1

    def __init__(self, file: str | None = None) -> None:
        self._file = file

    @cached_property
    def _found(self) -> Library | str:
        try:
            return find_library(self._file or os.environ.get("KERNPORT_CBLAS"))
        except kp.Unsupported as reason:
            return str(reason)

    @property
    def library(self) -> Library:
        if isinstance(self._found, str):
            raise kp.Unsupported(self._found)
        return self._found

    @property
    def reason(self) -> str | None:
        return self._found if isinstance(self._found, str) else None

    @property
    def details(self) -> str:
        return self.library.file

    def declines(self, call: kp.Call) -> str | None:
        if call.dtype not in TYPES or any(_dtype(x) != call.dtype.name for x in call.operands):
            return "it takes all float32 or all float64"
        if not all(0 < math.prod(x.shape) <= INT_MAX for x in (call, *call.operands)):
            return "an array is empty, or has more elements than a C int counts"
        place = _ALPHA_AT.get(call.operation)
        if place is not None and abs(call.arguments[place]) < float(np.finfo(call.dtype).tiny):
            return "with an alpha of 0 a BLAS reads no input, and would lose a NaN"
        return None

    def dot(self, x: Array, y: Array, out: Array = NEW) -> Array:
        return self._reduce("dot", out, x, y)

    def nrm2(self, x: Array, out: Array = NEW) -> Array:
        # Some libraries scale by the largest element, which turns infinities into NaN.
        return super().nrm2(x, out) if np.isnan(self._reduce("nrm2", out, x)) else out

    def asum(self, x: Array, out: Array = NEW) -> Array:
        return self._reduce("asum", out, x)

    def axpy(self, alpha: float, x: Array, y: Array, out: Array = NEW) -> Array:
        x = x.copy() if np.may_share_memory(x, out) else x
        np.copyto(out, y)
        self.library.call("axpy", out.dtype, x.size, alpha, *as_vector(x.reshape(-1)), out, 1)
        return out

    def scal(self, alpha: float, x: Array, out: Array = NEW) -> Array:
        np.copyto(out, x)
        self.library.call("scal", out.dtype, out.size, alpha, out, 1)
        return out

    def gemv(
        self, a: Array, x: Array, y: Array | None, alpha: float, beta: float, out: Array = NEW
    ) -> Array:
        if not x.all():  # BLIS passes over a zero in a vector, where 0 * NaN is due.
            return super().gemv(a, x, y, alpha, beta, out)
        flag, *matrix = as_matrix(a)
        stored, beta = a.shape if flag == AS_IT_IS else a.shape[::-1], _start(y, beta, out)
        arguments = *stored, alpha, *matrix, *as_vector(x), beta, out, 1
        self.library.call("gemv", out.dtype, ROW_MAJOR, flag, *arguments)
        return out

    def ger(self, x: Array, y: Array, a: Array | None, alpha: float, out: Array = NEW) -> Array:
        """By gemm, because a BLAS's own ger may pass over zeros too."""
        return self.gemm(x[:, None], y[None], a, alpha, 1, out)

    def gemm(
        self, a: Array, b: Array, c: Array | None, alpha: float, beta: float, out: Array = NEW
    ) -> Array:
        rows, columns = out.shape[-2:]
        if (rows == 1 and not a.all()) or (columns == 1 and not b.all()):  # As in gemv.
            return super().gemm(a, b, c, alpha, beta, out)
        beta, stack = _start(c, beta, out), out.shape[:-2]
        a, b = (np.broadcast_to(x, stack + x.shape[-2:]) for x in (a, b))
        for at in np.ndindex(stack):
            (a_flag, *left), (b_flag, *right) = as_matrix(a[at]), as_matrix(b[at])
            arguments = rows, columns, a.shape[-1], alpha, *left, *right, beta, out[at], columns
            self.library.call("gemm", out.dtype, ROW_MAJOR, a_flag, b_flag, *arguments)
        return out

    def linear(
        self,
        x: Array,
        w: Array | kp.Weights,
        bias: Array | None = None,
        activation: kp.Expression | None = None,
        residual: Array | None = None,
        out: Array = NEW,
    ) -> Array:
        w = w.data.view(np.float32) if isinstance(w, kp.Weights) else w
        result = out if residual is None else np.empty_like(out)  # The residual may be `out`.
        x, rows = x.reshape(-1, w.shape[1]), result.reshape(-1, w.shape[0])
        if len(x) == 1:
            self.gemv(w, x[0], bias, 1, 1, rows[0])
        else:
            self.gemm(x, w.T, bias, 1, 1, rows)
        if activation is not None:
            self.elementwise(activation, result, out=result)
        if residual is not None:
            with np.errstate(all="ignore"):
                np.add(result, residual, out=out)
        return out

    def _reduce(self, routine: str, out: Array, *vectors: Array) -> Array:
        arguments = [each for x in vectors for each in as_vector(x)]
        out[()] = self.library.call(routine, out.dtype, len(vectors[0]), *arguments)
        return out


def _dtype(x: Any) -> str | None:
    return {"f32": "float32"}.get(x.format) if isinstance(x, kp.Weights) else str(x.dtype.name)


def _start(addend: Array | None, beta: float, out: Array) -> float:
    """A BLAS adds in place. Put the addend in `out`, and give the beta to call with."""
    if addend is None:
        return 0
    np.copyto(out, addend)
    return beta
