"""Writing a model as a quantized GGUF file."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import kernport as kp
from kernport import k_quants
from kernport.errors import unknown
from kernport_llm.checkpoint import Tensor, slabs
from kernport_llm.files import Source, file_errors, locate
from kernport_llm.writing.draft import Draft, Pending, draft_from_gguf
from kernport_llm.writing.folder import draft_from_folder
from kernport_llm.writing.gguf import Outgoing, stored, write_gguf
from kernport_llm.writing.mixes import MIXES, Mix

_QUANTIZATION_VERSION = 2  # of the block formats' layouts
_LARGEST_WEIGHT = float(np.finfo(np.float16).max)

Progress = Callable[[int, int], object]


def quantize_model(
    source: Source,
    target: Source,
    mix: str = "q4_k_m",
    *,
    overwrite: bool = False,
    requantize: bool = False,
    progress: Progress = lambda done, total: None,
) -> None:
    """Write the model at `source` to the GGUF file `target`, which appears whole or not at all.

    `overwrite` lets it replace a file, though never one of the model's own. `requantize` accepts a
    model that is already quantized. `progress` is told of the tensors done and their total.
    """
    if (chosen := MIXES.get(str(mix).lower())) is None:
        raise kp.InvalidArgument(unknown("mix of formats", mix, MIXES))
    target = Path(target)
    with file_errors("write", target):
        _check_target(target, overwrite)  # before any download
    with file_errors("read", source):
        path = locate(source)
        model = draft_from_gguf(path) if path.is_file() else draft_from_folder(path)
        if target.exists() and any(map(target.samefile, model.paths)):
            raise kp.InvalidArgument(f"{target} is the model being read: name another file")
    for name, tensor in model.tensors.items():
        if kp.FORMATS[tensor.format].block > 1 and not requantize:
            raise kp.InvalidArgument(
                f"{path} is already quantized ({name} is {tensor.format}), and errors add up: "
                "start from a float model, or accept that with --requantize"
            )
    _write(model, chosen, target, progress)


def _write(model: Draft, mix: Mix, target: Path, progress: Progress) -> None:
    def pieces(tensor: Pending, format: str, number: int) -> Iterator[Any]:
        for part in tensor.parts():
            yield from _converted(part, format, pool)
            part.release()
        progress(number, len(model.tensors))

    tensors, tied = [], "output.weight" not in model.tensors
    for number, (name, tensor) in enumerate(model.tensors.items(), 1):
        format = mix.format_for(name, tensor.shape, model.layers, tied) or tensor.format
        tensors.append(Outgoing(name, format, tensor.shape, pieces(tensor, format, number)))
    metadata = {
        **model.metadata,
        "general.file_type": stored(mix.file_type),
        "general.quantization_version": stored(_QUANTIZATION_VERSION),
    }
    pool = ThreadPoolExecutor(kp.get_threads())
    try:
        with file_errors("write", target):
            write_gguf(target, metadata, tensors)
    finally:
        pool.shutdown(cancel_futures=True)


def _check_target(target: Path, overwrite: bool) -> None:
    if not target.parent.is_dir():
        raise kp.FileError(f"there is no folder at {target.parent}")
    if target.exists() and not target.is_file():
        raise kp.FileError(f"{target} is not a regular file: name the GGUF file to write")
    if target.exists() and not overwrite:
        raise kp.FileError(f"{target} exists already; --overwrite replaces it")


def _converted(tensor: Tensor, format: str, pool: Executor) -> Iterator[Any]:
    if format == tensor.format:
        return iter([tensor.data])
    shape = math.prod(tensor.shape[:-1]), tensor.shape[-1]
    weights = kp.Weights(tensor.format, shape, tensor.data)

    def convert(rows: slice) -> Any:
        values = weights.decode(rows)
        if not (largest := abs(values).max()) <= _LARGEST_WEIGHT:
            raise kp.FormatError(f"cannot quantize {tensor.name}: it has a weight of {largest}")
        if format == "q5_0":  # It stands in for Q4_K, and `kp.quantize` would only round it.
            return k_quants.encode(values, format)
        return kp.quantize(values, format).data

    return pool.map(convert, slabs(weights))
