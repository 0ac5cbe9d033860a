"""The errors raised on purpose. Each is also the built-in that a Python user would catch."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager


class KernportError(Exception):
    """The base of every error that kernport raises on purpose."""


class InvalidArgument(KernportError, ValueError):
    """An argument has a value that the call cannot take."""


class ShapeError(InvalidArgument):
    """The shapes of the arguments do not fit together."""


class OutOfRange(InvalidArgument, IndexError):
    """An index or a length points outside its array."""


class DTypeError(KernportError, TypeError):
    """An argument has the wrong type or dtype."""


class Unsupported(KernportError, ValueError):
    """The request is well formed, but this machine or this version cannot serve it."""


class SettingError(KernportError, ValueError):
    """An environment variable or the settings file holds something invalid."""


class FileError(KernportError, OSError):
    """A file is missing or cannot be read."""


class FormatError(KernportError, ValueError):
    """A file is damaged, or is not of the kind expected."""


class PluginWarning(UserWarning):
    """A plugin was left out because it failed to load."""


@contextmanager
def contained(subject: str, on_failure: Callable[[str], object] = str) -> Iterator[None]:
    """Turns any failure of a plugin's code, `sys.exit` included, into one warning.

    An interrupt and a bad setting are the user's own, and pass.
    """
    try:
        yield
    except (KeyboardInterrupt, SettingError):
        raise
    except BaseException as error:
        on_failure(cause := f"{type(error).__name__}: {error}")
        warnings.warn(f"kernport left out {subject}: {cause}", PluginWarning, stacklevel=1)


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for a name that is not among those known, with the likeliest correction."""
    from difflib import get_close_matches

    names = list(known)
    guesses = get_close_matches(str(name).lower(), names, n=1)
    hint = f"did you mean {guesses[0]!r}?" if guesses else f"choose from {', '.join(names)}"
    return f"unknown {kind} {name!r}; {hint}"
