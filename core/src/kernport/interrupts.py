"""Holds Ctrl-C back from code that does not survive an exception between any two lines."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from threading import get_ident, main_thread
from time import monotonic
from types import FrameType

#: A signal that comes again after so many seconds is handled at once: the block may have hung.
_PATIENCE = 5.0
_SIGNALS: set[int] = {*signal.valid_signals()}

#: The main thread, while it is inside a block. A child that another thread forks is not.
_holder: int | None = None


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Python's signal handlers run when the block has ended, and not inside it.

    Libraries need this while they are imported, and wherever they own a lock or native memory.
    """
    global _holder
    if get_ident() != main_thread().ident or get_ident() == _holder:
        yield  # Handlers run on the main thread alone.
        return

    handlers = {each: found for each in _SIGNALS if callable(found := signal.getsignal(each))}
    arrivals: dict[int, float] = {}

    def hold(number: int, frame: FrameType | None) -> None:
        waited = monotonic() - arrivals.setdefault(number, monotonic())
        if get_ident() != _holder or waited > _PATIENCE:
            arrivals.pop(number, None)
            handlers[number](number, frame)

    try:
        with suppress(ValueError):  # A subinterpreter sets none.
            for number in handlers:
                signal.signal(number, hold)
        _holder = get_ident()
        yield
    finally:
        _holder = None
        with ExitStack() as pending:  # Each runs, even if another raises.
            for number in list(arrivals):
                pending.callback(handlers[number], number, None)
            for number, handler in handlers.items():
                if signal.getsignal(number) is hold:  # The block may have set its own.
                    signal.signal(number, handler)
