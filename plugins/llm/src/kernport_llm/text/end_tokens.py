"""The tokens that end generation in a GGUF file, which are those that do in llama.cpp."""

from kernport_llm.files.settings import Settings
from kernport_llm.text.kinds import Kind

# Converters record one end token where a model may have several, so the rest go by name.
# Many files do not mark them as control tokens.
_NAMES = frozenset(
    {"<|end_of_text|>", "<|endoftext|>", "<|eom_id|>", "<|eot_id|>", "<|eot|>", "<|im_end|>"}
    | {"<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|end|>", "<|ifm|im_end|>", "[e~["}
    | {"<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<\uff5cend\u2581of\u2581sentence\uff5c>"}
    | {"<|call|>", "<|calls|>", "<|flush|>", "<|return|>", "<|tool_response>"}
)
_NAMES_IF_CONTROL = frozenset({"</s>", "<eos>"})  # Otherwise they are markup, as in HTML.
_GLM_NAMES = frozenset({"<|user|>", "<|observation|>"})  # It ends a turn by starting the next.

# A model that fills in the middle is done when it pads, or starts another repository or file.
# These are the names of each role's token, for a file that does not give its id.
_FILL_IN_THE_MIDDLE = {
    "fim_pad": {"<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"},
    "fim_rep": {"<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"},
    "fim_sep": {"<|file_sep|>", "<|plamo:file_separator|>"},
}


def end_ids(metadata: Settings) -> frozenset[int]:
    settings = metadata.under("tokenizer.ggml.")
    roles = "eos", "eot", "eom", *_FILL_IN_THE_MIDDLE
    ids = {id for role in roles for id in settings.ids(f"{role}_token_id")}
    if settings.get("model") == "llama" and "eos_token_id" not in settings:
        ids.add(2)  # as is usual in SentencePiece
    return frozenset({*ids, *metadata.ids("tokenizer.kernport.end_token_ids"), *by_name(metadata)})


def by_name(metadata: Settings) -> list[int]:
    settings = metadata.under("tokenizer.ggml.")
    if "tokens" not in settings:
        return []
    tokens = settings.list_of("tokens", str)
    kinds = settings.list_of("token_type", int) if "token_type" in settings else []
    names = set(_NAMES.intersection(tokens))
    if names & {"<|call|>", "<|calls|>"} and names & {"<|flush|>", "<|return|>"}:
        names.discard("<|end|>")  # In these formats it ends only a part of a turn.
    if "glm" in metadata.text("general.architecture", ""):
        names |= _GLM_NAMES
    for role, spellings in _FILL_IN_THE_MIDDLE.items():
        if f"{role}_token_id" not in settings:
            names |= spellings
    return [
        id
        for id, token in enumerate(tokens)
        if token in names or (token in _NAMES_IF_CONTROL and kinds[id : id + 1] == [Kind.CONTROL])
    ]
