"""Other libraries' arrays as NumPy's, without a copy."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernport.dtypes import as_dtype

_UNSIGNED, _BFLOAT = 1, 4  # DLPack's type codes.


class _TensorHead(ctypes.Structure):
    """The start of DLPack's DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Export:
    """A DLPack export that passes bfloat16, which NumPy rejects, off as unsigned integers."""

    def __init__(self, source: Any) -> None:
        self._capsule, self.__dlpack_device__ = source.__dlpack__(), source.__dlpack_device__
        head = _TensorHead.from_address(_capsule_pointer(self._capsule, b"dltensor"))
        self.is_bfloat = head.type_code == _BFLOAT
        if self.is_bfloat:
            head.type_code = _UNSIGNED

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule


def to_numpy(value: Any) -> NDArray[Any]:
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    try:
        return np.asarray(value) if hasattr(value, "__array__") else np.from_dlpack(value)
    except (TypeError, RuntimeError, BufferError):
        export = _Export(value)
        if not export.is_bfloat:
            raise
        # NumPy takes an unversioned export as read-only, though producers refuse to give one so.
        bits = np.from_dlpack(export)
        writable = {**bits.__array_interface__, "data": (bits.ctypes.data, False)}
        holder: Any = SimpleNamespace(__array_interface__=writable, owner=bits)
        return np.asarray(holder).view(as_dtype("bfloat16"))
