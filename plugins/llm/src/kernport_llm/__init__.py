"""Language models on kernport."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernport_llm.model import Model

__all__ = ["Model"]


def __getattr__(name: str) -> Any:
    # Plugin discovery imports this package in every program that uses kernport.
    if name == "Model":
        from kernport_llm.model import Model

        return Model
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
