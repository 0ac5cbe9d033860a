"""Puts an export's files into a folder: all of them or none, and over nothing of the user's."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from os.path import lexists
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import kernport as kp

#: The digest of each file as it was written, by which the next export knows its own.
MANIFEST = ".kernport-export.json"

#: These are meant to be edited, and a later export leaves the edited ones alone.
EXAMPLES = "main.c", "Makefile"


def edited_examples(folder: Path, names: Iterable[str]) -> list[str]:
    """Raises if any other of these files is there, and is not as an export left it."""
    with _reporting(folder):
        written = _manifest(folder)
        changed = [
            name
            for name in names
            if lexists(folder / name) and _digest(folder / name) != written.get(name, "")
        ]
    for name in changed:
        if name not in EXAMPLES or name not in written:
            raise _in_the_way(folder / name)
    return changed


def write(folder: Path, contents: Mapping[str, Any]) -> list[str]:
    """Write buffers under their names. Returns the edited examples, which are kept instead."""
    kept = edited_examples(folder, contents)
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}
    contents = {**contents, MANIFEST: json.dumps(digests, indent=2).encode()}
    with _reporting(folder):
        nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        with TemporaryDirectory(prefix=".kernport-", dir=nearest) as staging:
            drafts = [Path(staging, name) for name in contents if name not in kept]
            for draft in drafts:
                draft.write_bytes(contents[draft.name])
            folder.mkdir(parents=True, exist_ok=True)
            for draft in drafts:
                draft.replace(folder / draft.name)
    return kept


def _manifest(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((folder / MANIFEST).read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        raise _in_the_way(folder / MANIFEST) from None


def _digest(path: Path) -> str | None:
    if path.is_symlink() or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _in_the_way(path: Path) -> kp.FileError:
    return kp.FileError(
        f"{path} is not as an export left it, and would be lost; move it or choose another folder"
    )


@contextmanager
def _reporting(folder: Path) -> Iterator[None]:
    try:
        yield
    except kp.FileError:
        raise
    except OSError as error:
        raise kp.FileError(f"cannot write to {folder}: {error.strerror}") from error
