"""Names for the calls of a graph, which show in errors, printing, profiles and export."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import kernport as kp

current_label: ContextVar[str] = ContextVar("label", default="")


@contextmanager
def labelled(name: str) -> Iterator[None]:
    """Name the calls traced inside. Nested names are joined by slashes."""
    label = f"{outer}/{name}" if (outer := current_label.get()) else name
    token = current_label.set(label)
    try:
        with naming(label):
            yield
    finally:
        current_label.reset(token)


@contextmanager
def naming(label: str) -> Iterator[None]:
    """Begin the message of an error with a label, unless one from further in is there."""
    try:
        yield
    except kp.KernportError as error:
        if label and "label" not in vars(error):
            vars(error)["label"], error.args = label, (f"{label}: {error}",)
        raise
