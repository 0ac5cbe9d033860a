"""Object code on disk. It is disposable: damaged, foreign or unwritable, it costs only time."""

import hashlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from kernport.settings import settings, user_folder

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cached(description: str, definitions: Iterable[object], build: Callable[[], bytes]) -> bytes:
    """What `build` gives, reused until the description or the definitions' source changes."""
    sources = {source_digest(definition) for definition in definitions}
    folder = settings().cache or user_folder("cache")
    if folder is None or None in sources:
        return build()
    key = hashlib.sha256(repr([description, *sorted(map(str, sources))]).encode()).hexdigest()
    path = folder / f"{key}.kernel"
    with suppress(OSError):
        stored = path.read_bytes()
        checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum == _checksum(key, code):
            return code
    code = build()
    with suppress(OSError):
        _write(path, _checksum(key, code) + code)
    return code


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _write(path: Path, contents: bytes) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    handle, name = tempfile.mkstemp(".partial", dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(contents)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)


def source_digest(definition: object) -> str | None:
    """Covers the whole package that defines a function or class, since any of it may be inlined.

    None if the source does not tell all: there is no file, or the definition is a closure.
    """
    if "<locals>" in getattr(definition, "__qualname__", ""):
        return None
    return package_digest(definition.__module__.partition(".")[0])


@cache
def package_digest(name: str) -> str | None:
    """A digest of all the source of an imported package or module."""
    module = sys.modules.get(name)
    folders = getattr(module, "__path__", ())
    files = [path for folder in folders for path in sorted(Path(folder).rglob("*.py"))]
    try:
        sources = [path.read_bytes() for path in files or [Path(getattr(module, "__file__", ""))]]
    except (OSError, TypeError):
        return None
    return hashlib.sha256(b"\0".join(sources)).hexdigest()
