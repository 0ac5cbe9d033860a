"""Standard input that nobody has asked us to read.

It may be a pipe with text on its way, or one that a parent process has left open and will never
write to. Only waiting tells them apart.
"""

import os
import select
import stat
import sys
import time
from typing import BinaryIO

import click

PATIENCE = 10.0  # seconds
_MOMENT = 1.0


def may_add_to(file: BinaryIO | None) -> bool:
    """Whether it is other than `file`, and no device: a terminal, or nohup's unreadable one."""
    if sys.stdin is None or file is sys.stdin.buffer:
        return False
    try:
        status = os.fstat(sys.stdin.fileno())
    except OSError:  # A caller has put a stream of its own in its place.
        return sys.stdin.readable() and not sys.stdin.isatty()
    same = file is not None and os.path.samestat(status, os.fstat(file.fileno()))
    return not (same or stat.S_ISCHR(status.st_mode))


def is_being_read() -> bool:
    """Whether it is a file that another program has begun, as a shell's `while read` loop does."""
    try:
        # On Windows a pipe claims a position too.
        return stat.S_ISREG(os.fstat(sys.stdin.fileno()).st_mode) and sys.stdin.buffer.tell() > 0
    except OSError:
        return False


def await_input() -> bool:
    """Whether text or its end comes in time. The user is told of a wait."""
    if is_ready(min(_MOMENT, PATIENCE)):
        return True
    click.echo(
        f"waiting up to {PATIENCE:g} s for text on standard input: "
        "--file - waits without a limit, and < /dev/null not at all",
        err=True,
    )
    return is_ready(max(PATIENCE - _MOMENT, 0))


def is_ready(seconds: float = 0) -> bool:
    """Whether, within that time, a read would return."""
    try:
        if sys.platform != "win32":
            return bool(select.select([sys.stdin], [], [], seconds)[0])
        import _winapi  # There select takes only sockets.
        import msvcrt

        pipe, deadline = msvcrt.get_osfhandle(sys.stdin.fileno()), time.monotonic() + seconds
        while not (count := _winapi.PeekNamedPipe(pipe)[0]) and time.monotonic() < deadline:
            time.sleep(0.02)
        return bool(count)
    except OSError:  # It is no pipe, or has been closed.
        return True
