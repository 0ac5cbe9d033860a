"""The tensors in a folder's safetensors file, or in its shards."""

import json
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

import kernport as kp
from kernport_llm.checkpoint import Tensor
from kernport_llm.files.damage import cut_short, refuse_lookalike, refuse_unfilled
from kernport_llm.files.mapping import map_file, mapped_tensor
from kernport_llm.files.settings import Settings


def read_safetensors(folder: Path) -> Iterator[Tensor]:
    homes: dict[str, Path] = {}
    for path in _shards(folder):
        for tensor in _read_file(path):
            if homes.setdefault(tensor.name, path) != path:
                raise kp.FormatError(f"{path}: an earlier shard has {tensor.name!r} too")
            yield tensor


def _read_file(path: Path) -> list[Tensor]:
    try:
        safe_open(path, framework="numpy")  # It checks the header, but would copy the tensors.
    except SafetensorError as error:
        refuse_lookalike(path, "a safetensors file")
        raise cut_short(path, str(error)) from error
    data = map_file(path)
    start = 8 + int.from_bytes(data[:8], "little")
    entries = json.loads(data[8:start])
    entries.pop("__metadata__", None)

    tensors = []
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        if (dtype := entry["dtype"]) not in ("F32", "F16", "BF16"):
            raise kp.Unsupported(f"{path}: {name} has dtype {dtype}, which is not supported")
        extent = (start + offset for offset in entry["data_offsets"])
        tensors.append(mapped_tensor(name, dtype.lower(), tuple(entry["shape"]), data, *extent))
    refuse_unfilled(path, tensors)
    return tensors


def _shards(folder: Path) -> list[Path]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.is_file():
        return [whole]
    if not index.is_file():
        raise kp.FileError(f"{folder} has neither {whole.name} nor {index.name}{_instead(folder)}")
    weight_map = Settings.from_json(index).section("weight_map")
    names = sorted({weight_map.text(tensor) for tensor in weight_map})
    for name in names:
        if Path(name).name != name:
            raise kp.FormatError(f"{index} names a shard outside its folder: {name!r}")
        if not (folder / name).is_file():
            raise kp.FileError(f"{folder} lacks the shard {name!r}")
    return [folder / name for name in names]


def _instead(folder: Path) -> str:
    for path in sorted(folder.iterdir()):
        if path.suffix in (".part", ".crdownload", ".download", ".incomplete"):
            return f"; {path.name} is a download that did not finish"
        if path.match("pytorch_model*.bin"):
            return f"; {path.name} is a PyTorch checkpoint, which is not supported"
    return ""
