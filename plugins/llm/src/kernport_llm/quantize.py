"""Writing a model as a quantized GGUF file."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import kernport as kp
from kernport_llm.checkpoint import Tensor, slabs
from kernport_llm.files import Source, file_errors, locate
from kernport_llm.writing.draft import Draft, Pending, draft_from_gguf
from kernport_llm.writing.folder import draft_from_folder
from kernport_llm.writing.gguf import Outgoing, stored, write_gguf
from kernport_llm.writing.mixes import Mix, find_mix, is_quantized

_QUANTIZATION_VERSION = 2  # of the block formats' layouts
# GGUF's general.file_type, which says what most tensors are.
_FILE_TYPES = (
    {"f32": 0, "f16": 1, "bf16": 32, "q4_0": 2, "q4_1": 3, "q5_0": 8, "q5_1": 9, "q8_0": 7}
    | {"q4_k": 14, "q4_k_m": 15, "q5_k": 16, "q5_k_m": 17, "q6_k": 18}
    | {"tq1_0": 36, "tq2_0": 37, "mxfp4": 38}
)
_UNSTATED_FILE_TYPE = 1024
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
    chosen = find_mix(mix, for_file=True)
    if kp.FORMATS[chosen.usual].ggml_type is None:
        raise kp.Unsupported(f"{chosen.name} has no number in GGUF, so no file can hold it")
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
            yield from _converted(part, format, mix, pool)
            part.release()
        progress(number, len(model.tensors))

    tensors, tied = [], "output.weight" not in model.tensors
    for number, (name, tensor) in enumerate(model.tensors.items(), 1):
        format = tensor.format
        if is_quantized(name, tensor.shape):
            format = mix.format_for(name, tensor.shape[-1], model.layers, tied)
        tensors.append(Outgoing(name, format, tensor.shape, pieces(tensor, format, number)))
    metadata = {
        **model.metadata,
        "general.file_type": stored(_FILE_TYPES.get(mix.name, _UNSTATED_FILE_TYPE)),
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


def _converted(tensor: Tensor, format: str, mix: Mix, pool: Executor) -> Iterator[Any]:
    if format == tensor.format:
        return iter([tensor.data])
    shape = math.prod(tensor.shape[:-1]), tensor.shape[-1]
    weights = kp.Weights(tensor.format, shape, tensor.data)

    def convert(rows: slice) -> Any:
        values = weights.decode(rows)
        if not (largest := abs(values).max()) <= _LARGEST_WEIGHT:
            raise kp.FormatError(f"cannot quantize {tensor.name}: it has a weight of {largest}")
        return mix.encode(values, format)

    return pool.map(convert, slabs(weights))
