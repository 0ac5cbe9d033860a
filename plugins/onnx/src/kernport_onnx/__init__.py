"""ONNX models on kernport."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernport_onnx.options import (
        ExecutionMode,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
        get_available_providers,
        get_device,
        set_default_logger_severity,
    )
    from kernport_onnx.session import InferenceSession

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "RunOptions",
    "SessionOptions",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]


def __getattr__(name: str) -> Any:
    # Plugin discovery imports this package in every program, and few of them need onnx.
    if name in __all__:
        module = "session" if name == "InferenceSession" else "options"
        return getattr(import_module(f"kernport_onnx.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
