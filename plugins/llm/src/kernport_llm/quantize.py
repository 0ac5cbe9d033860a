"""Writing a model as a quantized GGUF file."""

import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import kernport as kp
from kernport.errors import unknown
from kernport_llm.checkpoint import Tensor
from kernport_llm.files import Source, file_errors, locate
from kernport_llm.files.gguf import GGUFFile, read_gguf
from kernport_llm.writing.gguf import Outgoing, stored, write_gguf
from kernport_llm.writing.mixes import MIXES, Mix

_QUANTIZATION_VERSION = 2  # of the block formats' layouts
_WEIGHTS_AT_ONCE = 1 << 20  # for each thread
_LARGEST_WEIGHT = float(np.finfo(np.float16).max)


def quantize_model(
    source: Source,
    target: Source,
    mix: str = "q4_k_m",
    *,
    overwrite: bool = False,
    requantize: bool = False,
    progress: Callable[[int, int], object] = lambda done, total: None,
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
        model = read_gguf(locate(source))
        if target.exists() and any(map(target.samefile, model.paths)):
            raise kp.InvalidArgument(f"{target} is the model being read: name another file")
    formats = _formats(model, chosen, requantize)
    metadata: Mapping[str, bytes | memoryview] = model.stored | {
        "general.file_type": stored(chosen.file_type),
        "general.quantization_version": stored(_QUANTIZATION_VERSION),
    }

    def pieces(index: int, tensor: Tensor, format: str) -> Iterator[Any]:
        yield from _converted(tensor, format, pool)
        tensor.release()
        progress(index + 1, len(formats))

    tensors = [
        Outgoing(name, formats[name], tensor.shape, pieces(index, tensor, formats[name]))
        for index, (name, tensor) in enumerate(model.tensors.items())
    ]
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


def _formats(model: GGUFFile, mix: Mix, requantize: bool) -> dict[str, str]:
    settings = model.metadata
    settings.require("general.type", "model")
    layers = settings.size(f"{settings.text('general.architecture')}.block_count")
    if not model.tensors:
        raise kp.FormatError(f"{settings.path} has no tensors")
    formats, tied = {}, "output.weight" not in model.tensors
    for name, tensor in model.tensors.items():
        formats[name] = mix.format_for(name, tensor.shape, layers, tied) or tensor.format
        if kp.FORMATS[tensor.format].block > 1 and not requantize:
            raise kp.InvalidArgument(
                f"{settings.path} is already quantized ({name} is {tensor.format}), and errors "
                "add up: start from a float model, or accept that with --requantize"
            )
    return formats


def _converted(tensor: Tensor, format: str, pool: Executor) -> Iterator[Any]:
    if format == tensor.format:
        return iter([tensor.data])
    rows, columns = math.prod(tensor.shape[:-1]), tensor.shape[-1]
    weights = kp.Weights(tensor.format, (rows, columns), tensor.data)
    step = math.ceil(_WEIGHTS_AT_ONCE / columns)

    def convert(start: int) -> Any:
        values = weights.decode(slice(start, start + step))
        if not (largest := abs(values).max()) <= _LARGEST_WEIGHT:
            raise kp.FormatError(f"cannot quantize {tensor.name}: it has a weight of {largest}")
        return kp.quantize(values, format).data

    return pool.map(convert, range(0, rows, step))
