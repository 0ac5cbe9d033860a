"""Finds a CBLAS, and calls its routines on arrays."""

import ctypes
import os
import site
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import kernport as kp

#: The letter that starts a routine's name, and the C type, for each dtype.
TYPES = {np.dtype(np.float32): ("s", "float"), np.dtype(np.float64): ("d", "double")}

_DECLARATIONS = """
    {T} {cblas}_{p}dot(int n, const {T} *x, int incx, const {T} *y, int incy);
    {T} {cblas}_{p}nrm2(int n, const {T} *x, int incx);
    {T} {cblas}_{p}asum(int n, const {T} *x, int incx);
    void {cblas}_{p}axpy(int n, {T} alpha, const {T} *x, int incx, {T} *y, int incy);
    void {cblas}_{p}scal(int n, {T} alpha, {T} *x, int incx);
    void {cblas}_{p}gemv(int order, int trans, int m, int n, {T} alpha, const {T} *a, int lda,
                         const {T} *x, int incx, {T} beta, {T} *y, int incy);
    void {cblas}_{p}gemm(int order, int transa, int transb, int m, int n, int k, {T} alpha,
                         const {T} *a, int lda, const {T} *b, int ldb, {T} beta, {T} *c, int ldc);
"""

# All have 32-bit integers. blas is last, because it may be the slow reference implementation.
_USUAL = "mkl_rt", "openblas", "scipy_openblas", "flexiblas", "blis-mt", "blis", "cblas", "blas"
_ACCELERATE = "/System/Library/Frameworks/Accelerate.framework/Accelerate"
# The system's loader cannot be asked for any version, so it is asked for each, the newest first.
_VERSIONS = [*(f".{major}" for major in reversed(range(10))), ""]


class Library:
    def __init__(self, file: str) -> None:
        """Raises OSError if it does not load, and AttributeError if it lacks a routine."""
        library = ctypes.CDLL(file)  # On a miss, cffi's own search would start a compiler.
        from cffi import FFI

        self.file, self._ffi = file, FFI()
        # The OpenBLAS that pip installs has names of its own, so as to live beside any other.
        self._cblas = "scipy_cblas" if hasattr(library, "scipy_cblas_sdot") else "cblas"
        for prefix, element in TYPES.values():
            self._ffi.cdef(_DECLARATIONS.format(cblas=self._cblas, p=prefix, T=element))
        self._opened = self._ffi.dlopen(self._ffi.cast("void *", library._handle))  # type: ignore[arg-type]
        self._routines = {name: getattr(self._opened, name) for name in dir(self._opened)}

    def call(self, routine: str, dtype: np.dtype[Any], *arguments: Any) -> Any:
        """An array is passed as the address of its first element. The GIL is released."""
        prefix, element = TYPES[dtype]
        plain = (
            self._ffi.cast(f"{element} *", x.ctypes.data) if isinstance(x, np.ndarray) else x
            for x in arguments
        )
        return self._routines[f"{self._cblas}_{prefix}{routine}"](*plain)


def find_library(file: str | None) -> Library:
    """The one named, or else the first of the usual ones that loads."""
    for each in [file] if file else _usual_files():
        try:
            return Library(each)
        except (OSError, AttributeError) as error:
            if file:
                raise kp.Unsupported(f"{file} is not a usable CBLAS: {error}") from error
    raise kp.Unsupported("found no CBLAS; install one, or name its file in KERNPORT_CBLAS")


def _usual_files() -> Iterator[str]:
    """Of each library, those of this Python's environment, and then the system's."""
    if sys.platform == "darwin":
        yield _ACCELERATE
    folders = [
        folder for folder in _folders() if folder.is_absolute() and os.access(folder, os.X_OK)
    ]
    for stem in _USUAL:
        if sys.platform == "win32":
            names = [f"{lib}{stem}{version}.dll" for version in _VERSIONS for lib in ("", "lib")]
        else:
            names = [f"lib{stem}.so{version}" for version in _VERSIONS]
        files = (folder / name for folder in folders for name in names)
        yield from map(str, filter(os.path.exists, files))
        yield from names


def _folders() -> Iterator[Path]:
    """Where pip and conda put libraries. The system's loader looks in none of them."""
    for prefix in sys.prefix, site.getuserbase():
        yield Path(prefix, "Library/bin" if sys.platform == "win32" else "lib")
    yield from (Path(packages, "scipy_openblas32/lib") for packages in sys.path)
    if sys.platform == "win32":
        yield from map(Path, os.get_exec_path())
