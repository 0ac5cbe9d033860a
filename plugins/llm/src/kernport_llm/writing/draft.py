"""A model in GGUF's terms, whose tensors have yet to be read and given their formats."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import kernport as kp
from kernport_llm.checkpoint import Tensor
from kernport_llm.files.gguf import read_gguf


class Pending(NamedTuple):
    format: str  # which it has unless the mix chooses another
    shape: tuple[int, ...]
    parts: Callable[[], Iterable[Tensor]]  # to be written one after another


@dataclass(frozen=True)
class Draft:
    metadata: Mapping[str, bytes | memoryview]  # as GGUF stores it
    tensors: Mapping[str, Pending]
    layers: int
    paths: list[Path]  # of the files that it comes from


def _as_it_is(tensor: Tensor) -> Pending:
    return Pending(tensor.format, tensor.shape, lambda: [tensor])


def draft_from_gguf(path: Path) -> Draft:
    """This takes a model of any architecture, as nothing in it need be understood."""
    file = read_gguf(path)
    file.metadata.require("general.type", "model")
    layers = file.metadata.size(f"{file.metadata.text('general.architecture')}.block_count")
    if not file.tensors:
        raise kp.FormatError(f"{path} has no tensors")
    tensors = {name: _as_it_is(tensor) for name, tensor in file.tensors.items()}
    return Draft(file.stored, tensors, layers, file.paths)
