"""A model in a folder, put in GGUF's terms: the tensors' names and the order of their values."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kernport as kp
from kernport_llm.checkpoint import Tensor, Tensors
from kernport_llm.config import Config
from kernport_llm.families import Family, find_family
from kernport_llm.files.folder import open_folder
from kernport_llm.files.sampling import GGUF_KEYS
from kernport_llm.files.settings import Settings
from kernport_llm.writing.draft import Draft, Pending
from kernport_llm.writing.gguf import stored
from kernport_llm.writing.settings import ARCHITECTURES, model_keys, refuse_changes
from kernport_llm.writing.vocabulary import tokenizer_keys

_EXPERT = re.compile(r"experts\.(?P<index>\d+)\.(?P<matrix>\w+)")


def draft_from_folder(folder: Path) -> Draft:
    checkpoint = open_folder(folder)
    config = checkpoint.config
    if (architecture := ARCHITECTURES.get(config.family)) is None:
        raise kp.Unsupported(f"a {config.family} model can be quantized only from a GGUF file")
    checkpoint.build_network()  # so that every tensor is known to be there, in its shape

    rename = find_family(config.family, lambda each: [each.name]).renaming()
    tensors = {rename(tensor.name): tensor for tensor in checkpoint.tensors.listing()}
    if config.tied and "output.weight" in tensors:
        tensors["token_embd.weight"] = tensors.pop("output.weight")
    keys, factors = model_keys(config, Settings.from_json(folder / "config.json"))
    tensors |= {name: _in_memory(name, values) for name, values in factors.items()}

    reader = find_family(architecture, lambda each: each.architectures)
    refuse_changes(config, reader.read_gguf(Settings(folder, keys), Tensors(folder, tensors)))
    metadata = {
        "general.architecture": architecture,
        "general.type": "model",
        "general.name": _name(folder),
        **{
            f"general.sampling.{GGUF_KEYS[key]}": value
            for key, value in checkpoint.sampling.items()
        },
        **{f"{architecture}.{key}": value for key, value in keys.items()},
    }
    metadata |= tokenizer_keys(folder, checkpoint, metadata)
    try:
        entries = {key: stored(value) for key, value in metadata.items()}
    except (struct.error, OverflowError, UnicodeError) as error:
        raise kp.FormatError(f"{folder} has a setting that GGUF cannot hold: {error}") from error
    return Draft(
        entries,
        _arranged(tensors, config, reader),
        config.layers,
        [path for path in folder.iterdir() if path.is_file() and path.suffix != ".gguf"],
    )


def _name(folder: Path) -> str:
    """The hub's cache keeps a model in models--owner--name/snapshots/commit."""
    folder = folder.resolve()
    cached = folder.parent.name == "snapshots"
    name = folder.parents[1].name.rpartition("--")[2] if cached else folder.name
    return name.encode(errors="replace").decode()


def _arranged(tensors: dict[str, Tensor], config: Config, reader: Family) -> dict[str, Pending]:
    stacks: defaultdict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        expert = _EXPERT.search(name)
        stacks[_EXPERT.sub(r"\g<matrix>_exps", name)][int(expert["index"]) if expert else 0] = (
            tensor
        )
    reorder = any(rope.interleaved != reader.interleaved_in_gguf for rope in config.ropes)

    def transposed(name: str) -> bool:
        return config.transposed and name.startswith("blk.")

    def parts(name: str) -> Iterator[Tensor]:
        for _, tensor in sorted(stacks[name].items()):
            if config.norm_offset and name.endswith("norm.weight"):
                values = kp.Weights(tensor.format, (1, tensor.shape[0]), tensor.data).decode(0)
                yield _in_memory(tensor.name, values + config.norm_offset)
            elif reorder and re.search(r"\.attn_[qk]\.", name):  # Halves become neighbours.
                halves = _elements(tensor).reshape(-1, 2, config.head_width // 2, *tensor.shape[1:])
                yield _holding(tensor, halves.swapaxes(1, 2).reshape(tensor.shape))
            else:
                yield _holding(tensor, _elements(tensor).T) if transposed(name) else tensor

    def shape(name: str) -> tuple[int, ...]:
        own = stacks[name][0].shape[:: -1 if transposed(name) else 1]
        return (len(stacks[name]), *own) if "_exps." in name else own

    # What is not quantized is float32, as llama.cpp computes with it in no other format.
    return {name: Pending("f32", shape(name), partial(parts, name)) for name in stacks}


def _elements(tensor: Tensor) -> NDArray[Any]:
    size = kp.FORMATS[tensor.format].block_bytes
    return np.frombuffer(tensor.data, f"u{size}").reshape(tensor.shape)


def _holding(tensor: Tensor, elements: NDArray[Any]) -> Tensor:
    return replace(tensor, shape=elements.shape, data=memoryview(elements.tobytes()))


def _in_memory(name: str, values: NDArray[Any]) -> Tensor:
    return Tensor(
        name, "f32", values.shape, memoryview(values.astype("f4").tobytes()), lambda: None
    )
