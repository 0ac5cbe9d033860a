"""Reading models from files."""

import os
import re
from pathlib import Path

import kernport as kp
from kernport_llm.checkpoint import Checkpoint

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.gguf)", re.ASCII | re.IGNORECASE)


def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Open a GGUF file, a folder of safetensors, or a name on the Hugging Face Hub."""
    # Each reader is imported on its own, so that no format pays for another's libraries.
    if not isinstance(source, str | os.PathLike):
        raise kp.DTypeError(f"a model is a path or a hub name, not {type(source).__name__}")
    if not source:
        raise kp.InvalidArgument("the model's path or hub name is empty")
    path = Path(os.path.expanduser(source))  # noqa: PTH111  pathlib raises on an unknown ~user
    try:
        if path.is_file():
            from kernport_llm.files.gguf_model import open_gguf

            return open_gguf(path)

        if not path.is_dir():
            path = _download(source, path)
        from kernport_llm.files.folder import open_folder

        return open_folder(path)
    except kp.KernportError:
        raise
    except OSError as error:
        raise kp.FileError(f"cannot read {path}: {error}") from error


def _download(source: str | os.PathLike[str], path: Path) -> Path:
    # "models/typo" is a slip in a path, not a hub name, when there is a folder called "models".
    if not (isinstance(source, str) and _HUB_NAME.fullmatch(source)) or path.parent.exists():
        raise kp.FileError(f"there is no file or folder at {path}")
    from kernport_llm.files.hub import download

    return download(source)
