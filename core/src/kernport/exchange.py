"""Other libraries' arrays as ours, and ours as theirs, without a copy.

NumPy makes and frees the DLPack capsules. Where it knows neither the device nor the dtype, the
capsule is relabelled on the way in or out, and NumPy holds a *phantom*: an array with the right
address and layout, whose elements must never be touched.
"""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernport.devices import Array, DeviceArray
from kernport.dtypes import DType, as_dtype
from kernport.views import Shape

# DLPack's numbers. The host can read its own memory, and what drivers pin or manage.
ON_HOST = 1, 0
_READABLE = 1, 3, 11, 13
_UNSIGNED, _BFLOAT = 1, 4
_VERSIONED_HEADER = 32  # The bytes before the tensor in a DLManagedTensorVersioned.


class _TensorHead(ctypes.Structure):
    """The start of DLPack's DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def to_array(value: Any) -> Array:
    """A NumPy array or, for one on a backend's device, an array there."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    if (where := tuple(map(int, value.__dlpack_device__())))[0] not in _READABLE:
        return _adopted(value, where)
    try:
        return np.asarray(value) if hasattr(value, "__array__") else np.from_dlpack(value)
    except (TypeError, RuntimeError, BufferError):
        if (array := borrow(value)).dtype.name != "bfloat16":
            raise
        return array


def borrow(value: Any, **options: Any) -> NDArray[Any]:
    """An array over the value's memory, which it keeps alive. Off the host, it is a phantom."""
    head = _head(capsule := value.__dlpack__(**options))
    head.device[:] = ON_HOST
    if is_bfloat := head.type_code == _BFLOAT:
        head.type_code = _UNSIGNED
    relabelled: Any = SimpleNamespace(__dlpack__=lambda **_: capsule)
    bits = np.from_dlpack(relabelled)
    # NumPy takes an unversioned export as read-only, though producers refuse to give one so.
    array = _over(bits.ctypes.data, bits.shape, bits.dtype, bits.strides, bits)
    return array.view(as_dtype("bfloat16")) if is_bfloat else array


def lend(array: DeviceArray, owner: object, where: tuple[int, int], max_version: Any) -> Any:
    """A capsule of an array whose `start` is an address. It keeps the owner alive."""
    is_bfloat = array.dtype.name == "bfloat16"
    dtype = np.dtype(np.uint16) if is_bfloat else array.dtype
    phantom = _over(array.start, array.shape, dtype, array.strides, owner)
    head = _head(capsule := phantom.__dlpack__(max_version=max_version))
    head.device[:] = where
    if is_bfloat:
        head.type_code = _BFLOAT
    return capsule


def _adopted(value: Any, where: tuple[int, ...]) -> Array:
    from kernport.plugins import backends

    for backend in backends():
        if (array := backend.device.adopt(value)) is not None:
            return array
    if hasattr(value, "__array__"):
        return np.asarray(value)
    raise BufferError(f"no backend runs on its device, which DLPack calls {where}")


def _head(capsule: Any) -> _TensorHead:
    name = _capsule_name(capsule)
    header = _VERSIONED_HEADER if name == b"dltensor_versioned" else 0
    return _TensorHead.from_address(_capsule_pointer(capsule, name) + header)


def _over(address: int, shape: Shape, dtype: DType, strides: Shape, owner: object) -> NDArray[Any]:
    layout = {"shape": shape, "typestr": dtype.str, "strides": strides, "data": (address, False)}
    holder: Any = SimpleNamespace(__array_interface__={**layout, "version": 3}, owner=owner)
    return np.asarray(holder)
