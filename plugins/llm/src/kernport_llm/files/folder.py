"""A model in a folder, as transformers saves it: config.json, safetensors and a tokenizer."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import kernport as kp
from kernport_llm.checkpoint import Checkpoint, Tensor, Tensors
from kernport_llm.config import Config
from kernport_llm.families import Family, find_family
from kernport_llm.files.safetensors import read_safetensors
from kernport_llm.files.sampling import sampling_from_folder
from kernport_llm.files.settings import Settings

if TYPE_CHECKING:
    from kernport_llm.text.tokenizer import Tokenizer

FILES = [
    "added_tokens.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
]


def open_folder(folder: Path) -> Checkpoint:
    if not (folder / "config.json").is_file() and (found := sorted(folder.glob("*.gguf"))):
        raise kp.FileError(f"{folder} is a folder: name a GGUF file in it, such as {found[0]}")
    for adapter in folder.glob("adapter_model.*"):
        raise kp.Unsupported(
            f"{adapter} is an adapter, such as LoRA: merge it into its model first"
        )
    config = read_config(folder / "config.json")
    family = find_family(config.family, lambda each: [each.name])
    tensors = Tensors(folder, _tensors(folder, family, config.tied))

    def build_tokenizer() -> "Tokenizer":
        from kernport_llm.text.from_folder import tokenizer_from_folder

        return tokenizer_from_folder(folder)

    generation = Settings.from_json(folder / "generation_config.json", optional=True)
    return Checkpoint(
        config, tensors, _end_ids(folder), build_tokenizer, sampling_from_folder(generation)
    )


def read_config(path: Path) -> Config:
    settings = Settings.from_json(path)
    family = find_family(settings.text("model_type"), lambda each: each.model_types)
    return family.read_json(settings)


def _tensors(folder: Path, family: Family, tied: bool) -> dict[str, Tensor]:
    """By their GGUF names."""
    tensors: dict[str, Tensor] = {}
    rename = family.renaming()
    for tensor in read_safetensors(folder):
        if re.search(family.unused_tensors, tensor.name):
            continue
        if (other := tensors.setdefault(rename(tensor.name), tensor)) is not tensor:
            raise kp.FormatError(f"{folder} has both {other.name} and {tensor.name}")
    if tied and (output := tensors.pop("output.weight", None)):
        embedding = tensors.setdefault("token_embd.weight", output)
        if embedding is not output and not _equal(embedding, output):
            raise kp.FormatError(
                f"{folder}: config.json sets tie_word_embeddings, but lm_head.weight differs from "
                "the embedding; set it to false to use lm_head.weight"
            )
    return tensors


def _equal(first: Tensor, second: Tensor) -> bool:
    equal = np.array_equal(np.frombuffer(first.data, "u2"), np.frombuffer(second.data, "u2"))
    first.release()
    second.release()
    return equal


def _end_ids(folder: Path) -> frozenset[int]:
    ids = set()
    for name in ("config.json", "generation_config.json"):
        ids.update(Settings.from_json(folder / name, optional=True).ids("eos_token_id"))
    # Many fine-tuned models name their end of turn to the tokenizer alone.
    tokenizer = Settings.from_json(folder / "tokenizer_config.json", optional=True)
    added, eos = tokenizer.section("added_tokens_decoder"), tokenizer.token("eos_token")
    ids.update(int(id) for id in added if id.isdecimal() and eos and added.token(id) == eos)
    return frozenset(ids)
