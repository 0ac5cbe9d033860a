"""From logits to the next token."""

import math
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

import kernport as kp
from kernport_llm.arguments import whole_number

MAX_TOKENS = 512

_NUMBER = (int, float, np.integer, np.floating)


class Options(TypedDict, total=False):
    """The keywords of the methods that generate."""

    max_tokens: int | None
    temperature: float
    top_k: int | None
    top_p: float
    seed: int | None
    ignore_eos: bool


class Sampler:
    """Applies temperature, then top-k, then top-p, and draws one token from what is left."""

    def __init__(
        self,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> None:
        if not (isinstance(temperature, _NUMBER) and 0 <= temperature < math.inf):
            raise kp.InvalidArgument(f"temperature must be 0 or more, not {temperature!r}")
        if not (isinstance(top_p, _NUMBER) and 0 < top_p <= 1):
            raise kp.InvalidArgument(f"top_p must be above 0 and at most 1, not {top_p!r}")
        self._temperature = float(temperature)
        self._top_k = 0 if top_k is None else whole_number("top_k", top_k, 0)
        self._top_p = float(top_p)
        self._rng = np.random.default_rng(None if seed is None else whole_number("seed", seed, 0))

    def __call__(self, logits: NDArray[np.float32]) -> int:
        best = int(logits.argmax())  # a NaN counts as the largest
        if not math.isfinite(logits[best]):
            raise kp.FormatError("the model's logits are not finite: its weights may be damaged")
        if self._temperature == 0:
            return best

        if 0 < self._top_k < len(logits):
            tokens = np.sort(np.argpartition(logits, -self._top_k)[-self._top_k :])
        else:
            tokens = np.arange(len(logits))
        with np.errstate(over="ignore"):  # a tiny temperature sends the others to -inf
            odds = np.exp((logits[tokens] - logits[best]).astype(np.float64) / self._temperature)
        if self._top_p < 1:
            kept = _nucleus(odds, self._top_p)
            tokens, odds = tokens[kept], odds[kept]

        edges = odds.cumsum()
        return int(tokens[edges.searchsorted(self._rng.random() * edges[-1], side="right")])


def _nucleus(odds: NDArray[np.float64], share: float) -> NDArray[np.intp]:
    """Where the fewest tokens stand that together hold `share` of the odds."""
    total = odds.sum()
    # Tokens under this floor hold less than 1 - share between them, so they need no sorting.
    (likely,) = np.nonzero(odds >= total * (1 - share) / len(odds))
    likely = likely[np.argsort(-odds[likely], kind="stable")]
    return likely[: odds[likely].cumsum().searchsorted(share * total) + 1]
