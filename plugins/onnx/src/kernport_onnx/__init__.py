"""ONNX models on kernport."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernport_onnx.session import InferenceSession, SessionOptions

__all__ = ["InferenceSession", "SessionOptions"]


def __getattr__(name: str) -> Any:
    # Plugin discovery imports this package in every program, and few of them need onnx.
    if name in __all__:
        return getattr(import_module("kernport_onnx.session"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
