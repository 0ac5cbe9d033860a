"""How well a model predicts a text, measured in the way that llama-perplexity does."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import kernport as kp
from kernport_llm.arguments import whole_number
from kernport_llm.model import Model


class Perplexity(NamedTuple):
    value: float
    error: float  # the standard error, were the tokens independent
    tokens: int  # how many were scored

    @classmethod
    def of(cls, losses: list[NDArray[np.float64]]) -> "Perplexity":
        joined = np.concatenate(losses)
        with np.errstate(over="ignore", invalid="ignore"):
            value, spread = float(np.exp(joined.mean())), float(joined.std(ddof=1))
        return cls(value, value * spread / math.sqrt(len(joined)), len(joined))


def perplexity(
    model: Model, text: str, context: int = 512, chunks: int | None = None
) -> Perplexity:
    """Over the first `chunks` runs of `context` tokens in `text`, or over all of them."""
    runs = split(model, text, context, chunks)
    return Perplexity.of([losses(model, run) for run in runs])


def split(model: Model, text: str, context: int, chunks: int | None) -> NDArray[np.int32]:
    """(chunks, context) ids. Each chunk starts with BOS, if the model wants one."""
    context = whole_number("context", context, 8)
    if context > model.context:
        raise kp.InvalidArgument(f"the model's context of {model.context} is less than {context}")
    ids = model.tokenizer.encode(text.removesuffix("\n"), literal=True)
    if (count := len(ids) // context) == 0:
        raise kp.InvalidArgument(
            f"the text has {len(ids)} tokens, and one chunk takes {context}: "
            "give a longer text or a shorter context"
        )
    if chunks is not None:
        count = min(count, whole_number("chunks", chunks, 1))
    runs = np.array(ids[: count * context], np.int32).reshape(count, context)
    if model.tokenizer.bos_id is not None:
        runs[:, 0] = model.tokenizer.bos_id
    return runs


def losses(model: Model, run: NDArray[np.int32]) -> NDArray[np.float64]:
    """The negative log-likelihood of each token that has more than half of the run before it."""
    half = len(run) // 2
    rows = model.logits(run, start=half)
    return np.array([_loss(row, id) for row, id in zip(rows, run[half + 1 :], strict=False)])


def _loss(logits: NDArray[np.float32], id: int) -> float:
    shifted = logits - logits.max()
    return math.log(np.exp(shifted).sum()) - float(shifted[id])
