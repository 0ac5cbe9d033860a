"""An answer as it grows: its tokens, its text, and why it ends."""

from collections.abc import Container, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from kernport_llm.sampling import Sampler, Sampling
from kernport_llm.text.stops import involves, until

if TYPE_CHECKING:
    from kernport_llm.text.tokenizer import Tokenizer

MAX_TOKENS = 512
HEADROOM = 128  # tokens reserved beyond a prompt, so that a short answer never moves the cache

Reason = Literal["end", "stop", "max_tokens", "context"]


class Options(Sampling, total=False):
    """The keywords of the methods that generate."""

    max_tokens: int | None
    ignore_eos: bool


@dataclass
class Job:
    """One prompt, and the tokens of its answer so far."""

    prompt: NDArray[np.int32]
    sample: Sampler
    end_ids: frozenset[int]
    limit: int
    reason: Reason  # for the limit
    answer: list[int] = field(default_factory=list)
    end: int | None = None  # the token that ended it

    @property
    def finished(self) -> bool:
        return len(self.answer) == self.limit

    @property
    def room(self) -> int:
        return len(self.prompt) + min(self.limit - 1, HEADROOM)

    def advance(self, logits: NDArray[np.float32]) -> bool:
        """Sample a token, and say whether it joined the answer."""
        if (token := self.sample(logits)) in self.end_ids:
            self.limit, self.reason, self.end = len(self.answer), "end", token
            return False
        self.answer.append(token)
        return True


class Answer(Iterator[str]):
    """Yields text as the model writes it."""

    def __init__(
        self,
        job: Job,
        tokens: Generator[int, None, None],
        tokenizer: "Tokenizer",
        stop: tuple[str, ...],
        continues: bool,
    ) -> None:
        self.prompt_tokens = len(job.prompt)
        #: For each token so far, the time that it took. The first includes reading the prompt.
        self.seconds: list[float] = []
        #: Why it ended, once it has.
        self.reason: Reason | None = None
        # Nothing here refers back to the answer, so dropping it frees its KV cache at once.
        self._job, self._tokens = job, tokens
        ids = _with_end(_timed(tokens, self.seconds), job, tokenizer.special)
        pieces = tokenizer.stream(
            ids, continues, wanted=lambda token: any(involves(string, token) for string in stop)
        )
        self._pieces = until(stop, pieces)

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            if end.value is not None:
                self.reason = "stop" if end.value else self._job.reason
            self.close()
            raise

    def close(self) -> None:
        """Stop early, and hand the KV cache on to the next run."""
        self._pieces.close()
        self._tokens.close()


def _timed(tokens: Iterable[int], seconds: list[float]) -> Iterator[int]:
    start = perf_counter()
    for token in tokens:
        seconds.append(perf_counter() - start)
        yield token
        start = perf_counter()


def _with_end(tokens: Iterable[int], job: Job, special: Container[int]) -> Iterator[int]:
    """The token that ends an answer is not shown, but it may complete a stop string."""
    yield from tokens
    if job.end is not None and job.end in special:
        yield job.end
