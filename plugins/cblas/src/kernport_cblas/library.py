"""Finds a CBLAS, and calls its routines on arrays."""

import ctypes
import sys
from typing import Any

import numpy as np

import kernport as kp

#: The letter that starts a routine's name, and the C type, for each dtype.
TYPES = {np.dtype(np.float32): ("s", "float"), np.dtype(np.float64): ("d", "double")}

_DECLARATIONS = """
    {T} cblas_{p}dot(int n, const {T} *x, int incx, const {T} *y, int incy);
    {T} cblas_{p}nrm2(int n, const {T} *x, int incx);
    {T} cblas_{p}asum(int n, const {T} *x, int incx);
    void cblas_{p}axpy(int n, {T} alpha, const {T} *x, int incx, {T} *y, int incy);
    void cblas_{p}scal(int n, {T} alpha, {T} *x, int incx);
    void cblas_{p}gemv(int order, int trans, int m, int n, {T} alpha, const {T} *a, int lda,
                       const {T} *x, int incx, {T} beta, {T} *y, int incy);
    void cblas_{p}gemm(int order, int transa, int transb, int m, int n, int k, {T} alpha,
                       const {T} *a, int lda, const {T} *b, int ldb, {T} beta, {T} *c, int ldc);
"""

# All have 32-bit integers. libblas is last, because it may be the slow reference implementation.
_USUAL = {
    "darwin": ["/System/Library/Frameworks/Accelerate.framework/Accelerate"],
    "win32": ["mkl_rt.2.dll", "libopenblas.dll", "openblas.dll"],
}
_ELSEWHERE = ["libmkl_rt.so.2", "libopenblas.so.0", "libblis.so.4", "libcblas.so.3", "libblas.so.3"]


class Library:
    def __init__(self, file: str) -> None:
        """Raises OSError if it does not load, and AttributeError if it lacks a routine."""
        handle = ctypes.CDLL(file)._handle  # On a miss, cffi's own search would start a compiler.
        from cffi import FFI

        self.file, self._ffi = file, FFI()
        for prefix, element in TYPES.values():
            self._ffi.cdef(_DECLARATIONS.format(p=prefix, T=element))
        self._opened = self._ffi.dlopen(self._ffi.cast("void *", handle))  # type: ignore[arg-type]
        self._routines = {name: getattr(self._opened, name) for name in dir(self._opened)}

    def call(self, routine: str, dtype: np.dtype[Any], *arguments: Any) -> Any:
        """An array is passed as the address of its first element. The GIL is released."""
        prefix, element = TYPES[dtype]
        plain = (
            self._ffi.cast(f"{element} *", x.ctypes.data) if isinstance(x, np.ndarray) else x
            for x in arguments
        )
        return self._routines[f"cblas_{prefix}{routine}"](*plain)


def find_library(file: str | None) -> Library:
    """The one named, or else the first of the usual ones that loads."""
    files = [file] if file else _USUAL.get(sys.platform, _ELSEWHERE)
    for each in files:
        try:
            return Library(each)
        except (OSError, AttributeError) as error:
            if file:
                raise kp.Unsupported(f"{file} is not a usable CBLAS: {error}") from error
    raise kp.Unsupported("found no CBLAS; install one, or name its file in KERNPORT_CBLAS")
