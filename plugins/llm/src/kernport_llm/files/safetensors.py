"""The tensors in a folder's safetensors file, or in its shards."""

import json
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

import kernport as kp
from kernport_llm.checkpoint import Tensor
from kernport_llm.files.mapping import map_file, mapped_tensor
from kernport_llm.files.settings import Settings


def read_safetensors(folder: Path) -> Iterator[Tensor]:
    for path in _shards(folder):
        try:
            safe_open(path, framework="numpy")  # It checks the header, but would copy the tensors.
        except SafetensorError as error:
            raise kp.FormatError(f"{path} is cut short or damaged: {error}") from error
        data = map_file(path)
        start = 8 + int.from_bytes(data[:8], "little")
        for name, entry in json.loads(data[8:start]).items():
            if name == "__metadata__":
                continue
            if (dtype := entry["dtype"]) not in ("F32", "F16", "BF16"):
                raise kp.Unsupported(f"{path}: {name} has dtype {dtype}, which is not supported")
            extent = (start + offset for offset in entry["data_offsets"])
            yield mapped_tensor(name, dtype.lower(), tuple(entry["shape"]), data, *extent)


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
