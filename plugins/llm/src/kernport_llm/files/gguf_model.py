"""A model in a GGUF file."""

from pathlib import Path
from typing import TYPE_CHECKING

from kernport_llm.checkpoint import Checkpoint, Tensors
from kernport_llm.families import find_family
from kernport_llm.files.gguf import read_gguf
from kernport_llm.files.sampling import sampling_from_gguf
from kernport_llm.text.end_tokens import end_ids

if TYPE_CHECKING:
    from kernport_llm.text.tokenizer import Tokenizer


def open_gguf(path: Path) -> Checkpoint:
    file = read_gguf(path)
    metadata, tensors = file.metadata, Tensors(path, file.tensors)
    metadata.require("general.type", "model")
    architecture = metadata.text("general.architecture")
    family = find_family(architecture, lambda each: each.architectures)
    config = family.read_gguf(metadata.under(f"{architecture}."), tensors)

    def build_tokenizer() -> "Tokenizer":
        from kernport_llm.text.from_gguf import tokenizer_from_gguf

        return tokenizer_from_gguf(metadata)

    sampling = sampling_from_gguf(metadata)
    return Checkpoint(config, tensors, end_ids(metadata), build_tokenizer, sampling)
