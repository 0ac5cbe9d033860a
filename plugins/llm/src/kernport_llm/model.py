"""A loaded language model, and the loop that generates with it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Self, Unpack

import numpy as np
from numpy.typing import NDArray

import kernport as kp
from kernport_llm.arguments import TokenIds, token_ids, whole_number
from kernport_llm.checkpoint import Checkpoint
from kernport_llm.families import FAMILIES
from kernport_llm.files import open_checkpoint
from kernport_llm.kv_cache import CachePool, KVCache
from kernport_llm.runner import Ids, Runner, chunks
from kernport_llm.sampling import MAX_TOKENS, Options, Sampler

if TYPE_CHECKING:
    from kernport_llm.text.chat import Messages
    from kernport_llm.text.tokenizer import Tokenizer

BATCH = 16  # the most sequences that decode together
HEADROOM = 128  # tokens reserved beyond a prompt, so that a short answer never moves the cache


class Model:
    """A language model. Any number of threads and generators may use one at the same time."""

    def __init__(self, checkpoint: Checkpoint, device: kp.Device) -> None:
        self.config = checkpoint.config
        self.end_ids = checkpoint.end_ids
        network = FAMILIES[self.config.family](self.config, checkpoint.tensors)
        checkpoint.tensors.refuse_leftovers()
        self._runner, self._device = Runner(self.config, network), device
        self._caches = CachePool(self.config, device)
        self._build_tokenizer = checkpoint.build_tokenizer

    @classmethod
    def load(
        cls,
        source: str | PathLike[str],
        quantize: str | None = None,
        device: str = "cpu",
        context: int | None = None,
    ) -> Self:
        """Load a GGUF file, a folder of safetensors, or a model on the Hugging Face Hub.

        `quantize` names a format to convert every matrix to. `context` replaces the model's own
        limit on the tokens in a sequence.
        """
        if quantize is not None:  # a format that cannot be written fails before any download
            quantize = kp.quantize(np.zeros((1, 256), np.float32), quantize).format
        if context is not None:
            context = whole_number("context", context, 1)
        home = kp.device(device)

        checkpoint = open_checkpoint(source)
        checkpoint.tensors.quantize = quantize
        config = replace(checkpoint.config, context=context or checkpoint.config.context)
        return cls(replace(checkpoint, config=config), home)

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its continuation may have together."""
        return self.config.context

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        """Built at first use, so that a model without a usable one still works by ids."""
        return self._build_tokenizer()

    def tokenize(self, text: str, add_special: bool = True) -> list[int]:
        """The ids of `text`, after a BOS token if `add_special` and the model wants one."""
        return self.tokenizer.encode(text, add_special)

    def generate(self, prompt: str, **options: Unpack[Options]) -> Iterator[str]:
        """Yield the text that continues `prompt`. The options are those of `generate_ids`."""
        tokens = self.generate_ids(self.tokenize(prompt), **options)
        return self.tokenizer.stream(tokens, continues=bool(prompt))

    def chat(self, messages: "Messages", **options: Unpack[Options]) -> Iterator[str]:
        """Yield the reply to `messages`, each a dict with a "role" and a "content"."""
        tokens = self.generate_ids(self.tokenizer.encode_chat(messages), **options)
        return self.tokenizer.stream(tokens, continues=False)

    def generate_ids(self, ids: TokenIds, **options: Unpack[Options]) -> Iterator[int]:
        """Yield the ids that follow `ids`, until an end token, `max_tokens` or a full context.

        The end token is not yielded. With `ignore_eos` it is a token like any other.
        """
        return self._continue(self._job(ids, **options))

    def generate_batch(
        self, prompts: Iterable[TokenIds], **options: Unpack[Options]
    ) -> list[list[int]]:
        """What `generate_ids` would give for each prompt alone, decoded together."""
        jobs = [self._job(ids, **options) for ids in prompts]
        waiting = sorted((job for job in jobs if job.limit), key=lambda job: len(job.prompt))
        for start in range(0, len(waiting), BATCH):
            self._continue_together(waiting[start : start + BATCH])
        return [job.answer for job in jobs]

    def logits(self, ids: TokenIds) -> NDArray[np.float32]:
        """For each of `ids`, the logits of the token after it: (tokens, vocabulary)."""
        prompt = self._prompt(ids, spare=0)
        logits = np.empty((len(prompt), self.config.vocabulary), np.float32)
        with self._caches.borrow() as cache:
            cache.reserve(len(prompt))
            for chunk, rows in zip(chunks(prompt), chunks(logits), strict=True):
                rows[:] = self._runner.append(cache, chunk, outputs=len(chunk))
        return logits

    def _prompt(self, ids: TokenIds, spare: int) -> NDArray[np.int32]:
        prompt = token_ids(ids, self.config.vocabulary)
        if len(prompt) + spare > self.context:
            raise kp.InvalidArgument(
                f"the prompt has {len(prompt)} tokens, and the context of {self.context} "
                f"has room for a prompt of {self.context - spare}"
            )
        return prompt

    def _job(
        self,
        ids: TokenIds,
        *,
        max_tokens: int | None = MAX_TOKENS,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        ignore_eos: bool = False,
    ) -> "_Job":
        prompt = self._prompt(ids, spare=1)
        limit = self.context - len(prompt)
        if max_tokens is not None:
            limit = min(limit, whole_number("max_tokens", max_tokens, 0))
        sampler = Sampler(temperature, top_k, top_p, seed)
        return _Job(prompt, limit, sampler, frozenset() if ignore_eos else self.end_ids)

    def _continue(self, job: "_Job") -> Iterator[int]:
        if job.finished:
            return
        with self._caches.borrow(keep=True) as cache:
            cache.reserve(job.room)
            logits = self._runner.read_prompt(cache, job.prompt)
            while job.advance(logits):
                yield job.answer[-1]
                if job.finished:
                    return
                logits = self._runner.append(cache, np.array(job.answer[-1:], np.int32), 1)[0]

    def _continue_together(self, jobs: list["_Job"]) -> None:
        cache = KVCache(self.config, self._device, len(jobs), max(job.room for job in jobs))
        for index, job in enumerate(jobs):
            with self._caches.borrow() as single:
                single.reserve(len(job.prompt))
                job.advance(self._runner.read_prompt(single, job.prompt))
                cache.take(index, single)
        while not all(job.finished for job in jobs):
            # A finished sequence keeps its place, and idles on one token at position 0.
            ids = np.array([[0 if job.finished else job.answer[-1]] for job in jobs], np.int32)
            starts = [0 if job.finished else len(job.prompt) + len(job.answer) - 1 for job in jobs]
            for job, (logits,) in zip(jobs, self._runner.feed(cache, ids, starts, 1), strict=True):
                if not job.finished:
                    job.advance(logits)


@dataclass
class _Job:
    """One prompt, and its answer so far."""

    prompt: Ids
    limit: int
    sample: Sampler
    end_ids: frozenset[int]
    answer: list[int] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return len(self.answer) == self.limit

    @property
    def room(self) -> int:
        return len(self.prompt) + min(self.limit - 1, HEADROOM)

    def advance(self, logits: NDArray[np.float32]) -> bool:
        """Sample a token, and say whether it joined the answer."""
        if (token := self.sample(logits)) in self.end_ids:
            self.limit = len(self.answer)
            return False
        self.answer.append(token)
        return True
