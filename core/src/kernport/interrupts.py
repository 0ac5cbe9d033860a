"""Holds Ctrl-C back from code that does not survive an exception between any two lines."""

import signal
from _thread import get_ident
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic
from types import FrameType

#: A signal that comes again after so many seconds is handled at once: the block may have hung.
_PATIENCE = 5.0

_SIGNALS = signal.valid_signals()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Python's signal handlers run when the block has ended, and not inside it.

    Libraries need this while they are imported, and wherever they own a lock or native memory.
    """
    handlers: dict[int, Callable[[int, FrameType | None], object]] = {
        number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))
    }
    arrivals: dict[int, float] = {}
    holder: int | None = None

    def hold(number: int, frame: FrameType | None) -> None:
        # It may outlive the block: in a child that another thread forks, or kept by a library.
        if (
            holder != get_ident()
            or monotonic() - arrivals.setdefault(number, monotonic()) > _PATIENCE
        ):
            arrivals.pop(number, None)
            handlers[number](number, frame)

    try:
        with suppress(ValueError):  # Only the main thread sets handlers, or is interrupted by them.
            for number in handlers:
                signal.signal(number, hold)
        holder = get_ident()
        yield
    finally:
        holder = None
        with ExitStack() as pending:  # Each runs, even if another raises.
            for number in arrivals:
                pending.callback(handlers[number], number, None)
            with suppress(ValueError):
                for number, handler in handlers.items():
                    if signal.getsignal(number) is hold:
                        signal.signal(number, handler)
