"""Inference kernels for NumPy arrays on any processor."""

from kernport import operations, thread_limits  # noqa: F401
from kernport.backend import Backend, Recording, recordable
from kernport.blas import Blas
from kernport.calls import Call
from kernport.compute import NEW, Compute
from kernport.devices import HOST, Array, Device, DeviceArray
from kernport.errors import (
    DTypeError,
    FileError,
    FormatError,
    InvalidArgument,
    KernportError,
    OutOfRange,
    PluginWarning,
    SettingError,
    ShapeError,
    Unsupported,
)
from kernport.expressions import Expression
from kernport.formats import FORMATS, Format
from kernport.inspection import which
from kernport.operations import *  # noqa: F403
from kernport.operations.quantization import dequantize, quantize
from kernport.plugins import API_VERSION, backends, hookimpl
from kernport.profiling import profile
from kernport.routing import device, require, to_device, using
from kernport.settings import get_threads, set_threads
from kernport.weights import Weights
from kernport.windows import Window

__all__ = [
    "API_VERSION",
    "FORMATS",
    "HOST",
    "NEW",
    "Array",
    "Backend",
    "Blas",
    "Call",
    "Compute",
    "DTypeError",
    "Device",
    "DeviceArray",
    "Expression",
    "FileError",
    "Format",
    "FormatError",
    "InvalidArgument",
    "KernportError",
    "OutOfRange",
    "PluginWarning",
    "Recording",
    "SettingError",
    "ShapeError",
    "Unsupported",
    "Weights",
    "Window",
    "backends",
    "dequantize",
    "device",
    "get_threads",
    "hookimpl",
    "profile",
    "quantize",
    "recordable",
    "require",
    "set_threads",
    "to_device",
    "using",
    "which",
]
__all__ += operations.__all__
