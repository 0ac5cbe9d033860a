"""Reading models from files."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import kernport as kp
from kernport_llm.checkpoint import Checkpoint

Source = str | os.PathLike[str]

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)(:(?P<file>.+)|(?<!\.gguf))", re.A | re.I)


def open_checkpoint(source: Source) -> Checkpoint:
    """Open a GGUF file, a folder of safetensors, or a name on the Hugging Face Hub."""
    # Each reader is imported on its own, so that no format pays for another's libraries.
    with file_errors("read", source):
        if (path := locate(source)).is_file():
            from kernport_llm.files.gguf_model import open_gguf

            return open_gguf(path)
        from kernport_llm.files.folder import open_folder

        return open_folder(path)


def locate(source: Source) -> Path:
    """The file or folder that holds a model, fetched from the hub if need be."""
    if not isinstance(source, str | os.PathLike):
        raise kp.DTypeError(f"a model is a path or a hub name, not {type(source).__name__}")
    if not source:
        raise kp.InvalidArgument("the model's path or hub name is empty")
    path = Path(os.path.expanduser(source))  # noqa: PTH111  pathlib raises on an unknown ~user
    if path.is_file() or path.is_dir():
        return path

    name = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    # "models/typo" is a slip in a path, not a hub name, when there is a folder called "models".
    if name is None or (not name["file"] and path.parent.exists()):
        is_name = "://" in str(source) or not (path.suffix or path.parent.parts)
        hint = "; a model on the hub is named owner/name or owner/name:file.gguf" * is_name
        raise kp.FileError(f"there is no file or folder at {source}{hint}")
    from kernport_llm.files.hub import download

    return download(name["repository"], name["file"])


@contextmanager
def file_errors(action: str, path: Source) -> Iterator[None]:
    try:
        yield
    except kp.KernportError:
        raise
    except OSError as error:
        raise kp.FileError(f"cannot {action} {path}: {error}") from error
