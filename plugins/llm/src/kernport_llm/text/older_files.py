"""The vocabulary of a folder that has no tokenizer.json."""

import base64
from pathlib import Path
from typing import Any

import kernport as kp
from kernport_llm.text.kinds import Kind
from kernport_llm.text.pre_tokenizers import PRE_TOKENIZERS
from kernport_llm.text.vocabulary import Vocabulary


def read_sentencepiece(path: Path) -> Vocabulary:
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    schema: Any = sentencepiece_model_pb2  # its classes are made at import
    try:
        model = schema.ModelProto.FromString(path.read_bytes())
    except (DecodeError, UnicodeDecodeError) as error:
        raise kp.FormatError(f"{path} is not a SentencePiece model: {error}") from error
    tokens = [piece.piece for piece in model.pieces]
    if not model.HasField("normalizer_spec") or not all(type(each) is str for each in tokens):
        raise kp.FormatError(f"{path} is not a SentencePiece model, or is cut short")

    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    for feature, used in {
        "another algorithm than BPE": trainer.model_type != trainer.BPE,
        "spaces at the ends of words": trainer.treat_whitespace_as_suffix,
        "normalization": normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces,
    }.items():
        if used:
            raise kp.Unsupported(f"{path}: a SentencePiece model with {feature} is not supported")
    return Vocabulary(
        path,
        tokens,
        [Kind.SYMBOL if piece.type == piece.USER_DEFINED else piece.type for piece in model.pieces],
        [piece.score for piece in model.pieces],
        space_before="always" if normalizer.add_dummy_prefix else "never",
    )


def read_glm4_ranks(path: Path) -> Vocabulary:
    """GLM-4's tokenizer.model is in tiktoken's format: a line for each token, best first."""
    # Byte-level BPE spells a printable byte as in Latin-1, and the others from U+0100 on.
    hidden = [*range(33), *range(127, 161), 173]
    spelling = {byte: code for code, byte in enumerate(hidden, 256)}
    try:
        rows = [line.split() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
        ranks = {int(rank): base64.b64decode(token, validate=True) for token, rank in rows}
        tokens = [ranks[id].decode("latin-1").translate(spelling) for id in range(len(rows))]
    except (ValueError, KeyError) as error:
        raise kp.FormatError(f"{path} is not a list of tokens and their ranks") from error
    return Vocabulary(path, tokens, [Kind.NORMAL] * len(tokens), words=PRE_TOKENIZERS["glm4"])
