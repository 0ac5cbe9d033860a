"""The tensors in a folder's safetensors file, or in its shards."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  teaches NumPy the name "bfloat16", by which safetensors asks for it
import numpy as np
from safetensors import SafetensorError, safe_open

import kernport as kp
from kernport_llm.checkpoint import Tensor
from kernport_llm.files.settings import Settings


def read_safetensors(folder: Path) -> Iterator[Tensor]:
    for path in _shards(folder):
        try:
            file: Any = safe_open(path, framework="numpy")
        except SafetensorError as error:
            raise kp.FormatError(f"{path} is cut short or damaged: {error}") from error
        for name in file.keys():  # noqa: SIM118  not a dict
            header = file.get_slice(name)
            dtype = header.get_dtype()
            if dtype not in ("F32", "F16", "BF16"):
                raise kp.Unsupported(f"{path}: {name} has dtype {dtype}, which is not supported")
            yield Tensor(name, dtype.lower(), tuple(header.get_shape()), partial(_read, file, name))


def _shards(folder: Path) -> list[Path]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.is_file():
        return [whole]
    if not index.is_file():
        raise kp.FileError(f"{folder} has neither {whole.name} nor {index.name}")
    weight_map = Settings.from_json(index).section("weight_map")
    names = sorted({weight_map.text(tensor) for tensor in weight_map})
    for name in names:
        if Path(name).name != name:
            raise kp.FormatError(f"{index} names a shard outside its folder: {name!r}")
        if not (folder / name).is_file():
            raise kp.FileError(f"{folder} lacks the shard {name!r}")
    return [folder / name for name in names]


def _read(file: Any, name: str) -> memoryview:
    # Read-only, so that `Weights` adopts this copy instead of making another.
    array = file.get_tensor(name).reshape(-1).view(np.uint8)
    return memoryview(array).toreadonly()
