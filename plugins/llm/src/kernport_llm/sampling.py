"""From logits to the next token.

A vocabulary has up to 262,144 entries and this runs between every two steps of a model, so nothing
here sorts it or takes a running sum over it.
"""

import math
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

import kernport as kp
from kernport_llm.arguments import real_number, whole_number

RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.001, 1000),
}

_GROUP = 512  # tokens whose odds are summed, or whose best is found, together

Scores = NDArray[np.float32]
Places = NDArray[np.intp]


class Sampling(TypedDict, total=False):
    """The keywords of `Sampler`. None stands for the model's own choice."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None


class Sampler:
    """Draws the tokens of one sequence.

    It applies the penalty, temperature, top-k, top-p and min-p in that order, as transformers does.
    """

    def __init__(
        self,
        prompt: NDArray[np.int32],
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
    ) -> None:
        self._temperature = _checked("temperature", temperature)
        self._top_k = whole_number("top_k", top_k, 0)
        self._top_p = _checked("top_p", top_p)
        self._min_p = _checked("min_p", min_p)
        self._penalty = _checked("repetition_penalty", repetition_penalty)
        seed = None if seed is None else whole_number("seed", seed, 0)
        # NumPy imports its generators at first use, which a greedy run need not wait for.
        self._random = np.random.default_rng(seed).random if self._temperature else None
        self._seen = np.array([] if self._penalty == 1 else [*set(prompt.tolist())], np.intp)

    def __call__(self, logits: Scores) -> int:
        if self._penalty == 1:
            return self._choose(logits)
        logits, repeats = logits.copy(), logits[self._seen]
        logits[self._seen] = np.where(repeats > 0, repeats / self._penalty, repeats * self._penalty)
        if (token := self._choose(logits)) not in self._seen:
            self._seen = np.append(self._seen, token)
        return token

    def _choose(self, logits: Scores) -> int:
        best = int(logits.argmax())  # a NaN counts as the largest
        if not math.isfinite(logits[best]):
            raise kp.FormatError("the model's logits are not finite: its weights may be damaged")
        if self._random is None:
            return best
        if 0 < self._top_k < len(logits):
            tokens = _largest(logits, self._top_k)
            return int(tokens[self._draw(self._odds(logits[tokens] - logits[best]))])
        return self._draw(self._odds(logits - logits[best]))

    def _odds(self, gaps: Scores) -> Scores:
        """Each token's probability over that of the best, from how far its logit falls short."""
        with np.errstate(over="ignore", under="ignore"):
            gaps *= min(max(1 / self._temperature, 1e-30), 1e30)  # which float32 can hold
            return np.exp(gaps, out=gaps)

    def _draw(self, odds: Scores) -> int:
        assert self._random is not None
        if self._top_p == 1 and not self._min_p:
            return _pick(odds, self._random())

        # A token is in the nucleus if those that outrank it hold less than `share`. If the one
        # drawn is not, the nucleus lies among those, so draw again from them alone.
        share = self._top_p * float(odds.sum()) if self._top_p < 1 else math.inf
        places = np.flatnonzero(odds >= self._min_p) if self._min_p else None
        while True:
            left = odds if places is None else odds[places]
            drawn = _pick(left, self._random())
            ahead = _outranking(left, drawn)
            if not len(ahead) or left[ahead].sum() < share:
                return drawn if places is None else int(places[drawn])
            places = ahead if places is None else places[ahead]


def _checked(name: str, value: float) -> float:
    return real_number(name, value, *RANGES[name])


def _largest(logits: Scores, count: int) -> Places:
    """Where the `count` largest lie, in the order of their places."""
    # That many groups each have a logit at or above the floor, and few others reach it.
    groups = max(_GROUP, 4 * count)
    floor = -np.inf
    if rows := len(logits) // groups:
        tops = logits[: rows * groups].reshape(rows, groups).max(0)
        floor = np.partition(tops, -count)[-count]
    places = np.flatnonzero(logits >= floor)
    return np.sort(places[np.argpartition(logits[places], -count)[-count:]])


def _outranking(odds: Scores, place: int) -> Places:
    """The places with higher odds, and the earlier ones with the same."""
    higher = odds > odds[place]
    np.greater_equal(odds[:place], odds[place], out=higher[:place])
    return np.flatnonzero(higher)


def _pick(odds: Scores, fraction: float) -> int:
    """The place at which the running sum passes this fraction of the total."""
    group, fraction = _locate(np.add.reduceat(odds, np.arange(0, len(odds), _GROUP)), fraction)
    start = group * _GROUP
    return start + _locate(odds[start : start + _GROUP], fraction)[0]


def _locate(odds: Scores, fraction: float) -> tuple[int, float]:
    """As `_pick`, and also how far into that place the fraction falls."""
    edges = odds.cumsum(dtype=np.float64)
    point = min(fraction * edges[-1], math.nextafter(edges[-1], 0))
    place = int(edges.searchsorted(point, side="right"))
    start = edges[place - 1] if place else 0.0
    return place, (point - start) / (edges[place] - start)
