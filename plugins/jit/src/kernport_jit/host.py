"""Which architecture's code this process runs, for the processors' plugins to ask."""

import os
import sys
import sysconfig


def process_architecture() -> str:
    """The system's name for it, in lower case.

    `platform.machine` will not do. On Windows it names the hardware, which may be emulating us.
    """
    if sys.platform == "win32":
        return sysconfig.get_platform().removeprefix("win-")
    return os.uname().machine.lower()
