"""Object code on disk. It is disposable: damaged, foreign or unwritable, it costs only time."""

import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from kernport.settings import settings, user_folder

#: Room for some ten thousand kernels.
MAX_BYTES = 256 << 20

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 4096
#: An entry, or one whose writer has not finished. The folder may hold other people's files too.
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.kernel(\w+\.partial)?")

#: The bytes that this process may yet write to each folder before it trims that again.
_allowance: dict[Path, int] = {}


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
            with suppress(OSError):
                os.utime(path)  # Many file systems keep no time of last reading.
            return code
    code = build()
    with suppress(OSError):
        _make_room(folder, _CHECKSUM_BYTES + len(code))
        _write(path, _checksum(key, code) + code)
    return code


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _make_room(folder: Path, size: int) -> None:
    """Listing the folder takes time, so each trimming makes room for many entries."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if _allowance.get(folder, 0) < _on_disk(size):
        _allowance[folder] = max(MAX_BYTES // 64, _on_disk(size))
        _trim(folder, MAX_BYTES - _allowance[folder])
    _allowance[folder] -= _on_disk(size)


def _trim(folder: Path, limit: int) -> None:
    """Deletes the least recently used. Other processes may be doing the same, or using them."""
    entries = []
    with os.scandir(folder) as listing:
        for entry in listing:
            with suppress(OSError):
                if _OWN_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
    for _, size, name in sorted(entries, reverse=True):
        if (limit := limit - _on_disk(size)) < 0:
            with suppress(OSError):
                (folder / name).unlink()


def _on_disk(size: int) -> int:
    return size + -size % _BLOCK_BYTES


def _write(path: Path, contents: bytes) -> None:
    handle, name = tempfile.mkstemp(".partial", path.name, path.parent)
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
