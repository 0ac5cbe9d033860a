"""A model in a GGUF file."""

from pathlib import Path
from typing import TYPE_CHECKING

from kernport_llm.checkpoint import Checkpoint, Tensors
from kernport_llm.families import find_family
from kernport_llm.files.gguf import read_gguf
from kernport_llm.files.sampling import sampling_from_gguf
from kernport_llm.files.settings import Settings
from kernport_llm.text.kinds import Kind

if TYPE_CHECKING:
    from kernport_llm.text.tokenizer import Tokenizer

# Converters record one end token where a model may have several, so the rest go by name.
# Many files do not mark them as control tokens.
_END_TOKENS = frozenset(
    {"<|end_of_text|>", "<|endoftext|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>"}
    | {"<end_of_turn>", "<|end|>"}
)
_END_TOKENS_IF_CONTROL = frozenset({"</s>", "<eos>"})  # Otherwise they are markup, as in HTML.
_GLM_END_TOKENS = frozenset({"<|user|>", "<|observation|>"})  # It ends a turn by starting the next.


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

    end_ids = _end_ids(architecture, metadata.under("tokenizer.ggml."))
    return Checkpoint(config, tensors, end_ids, build_tokenizer, sampling_from_gguf(metadata))


def _end_ids(family: str, settings: Settings) -> frozenset[int]:
    ids = {id for role in ("eos", "eot", "eom") for id in settings.ids(f"{role}_token_id")}
    if "tokens" in settings and "token_type" in settings:
        names = _END_TOKENS | _GLM_END_TOKENS if "glm" in family else _END_TOKENS
        pairs = zip(
            settings.list_of("tokens", str), settings.list_of("token_type", int), strict=False
        )
        ids |= {
            id
            for id, (token, kind) in enumerate(pairs)
            if token in names or (token in _END_TOKENS_IF_CONTROL and kind == Kind.CONTROL)
        }
    return frozenset(ids)
