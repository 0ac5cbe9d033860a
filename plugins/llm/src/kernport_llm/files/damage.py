"""Names for the things that people end up with in place of a model's file."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

import kernport as kp
from kernport_llm.checkpoint import Tensor

_HEAD = 512  # bytes; enough to tell what a file is
_AGAIN = "download the model again, from its direct link"

# Each pattern matches the start of a file. Text may come after a byte order mark and blank lines.
_TEXT = rb"(?i)(\xef\xbb\xbf)?\s*"
_LOOKALIKES = {
    rb"\Z": "empty",
    rb"\0{64}": "all zeros at its start, like a download that did not finish",
    _TEXT + rb"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
    _TEXT + rb"<(!doctype|!--|html|head|body|\?xml)": f"a web page; {_AGAIN}",
    _TEXT + rb'(\{\s*"(error|message)"|(entry|repository) not found|invalid username|access to)': (
        f"a server's error message; {_AGAIN}"
    ),
    rb"lmgg|fmgg|tjgg": "in the old GGML format; get the model as GGUF",
    rb"GGUF": "a GGUF file; give its own path",
    rb"PK\x03\x04": "a zip archive or a PyTorch checkpoint; get the model as GGUF or safetensors",
    rb"\x1f\x8b\x08": "compressed with gzip; unpack it first",
}


def head_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD)


def refuse_lookalike(path: Path, wanted: str) -> None:
    """For a file that has turned out not to be `wanted`: say what it is, if that is known."""
    head = head_of(path)
    for pattern, what in _LOOKALIKES.items():
        if re.match(pattern, head):
            raise kp.FormatError(f"{path} is not {wanted}: it is {what}")


def cut_short(path: Path, evidence: str) -> kp.FormatError:
    return kp.FormatError(
        f"{path} is cut short, like a download that did not finish, or damaged: {evidence}"
    )


def refuse_unfilled(path: Path, tensors: Iterable[Tensor]) -> None:
    """Some downloaders make the whole file first, of zeros. `tensors` are in the file's order."""
    for tensor in reversed(list(tensors)):
        data = np.frombuffer(tensor.data, np.uint8)
        if data[:_HEAD].any() or data.any():  # The first spares a sound file from being read.
            return
        if len(tensor.shape) > 1:  # A bias may well be zero.
            raise kp.FormatError(
                f"{path} holds only zeros from {tensor.name} to its end, "
                "like a download that did not finish"
            )
