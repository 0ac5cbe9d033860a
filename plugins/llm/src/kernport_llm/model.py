"""A loaded language model, and the loop that generates with it."""

import functools
import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from os import PathLike
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

import kernport as kp
from kernport.errors import unknown
from kernport.placement import device_for
from kernport_llm.answer import MAX_TOKENS, Answer, Job, Options
from kernport_llm.arguments import ContextFull, TokenIds, stop_strings, token_ids, whole_number
from kernport_llm.checkpoint import Checkpoint
from kernport_llm.files import open_checkpoint
from kernport_llm.kv_cache import CachePool, KVCache
from kernport_llm.runner import Runner, chunks
from kernport_llm.sampling import Sampler, Sampling
from kernport_llm.writing.mixes import find_mix

if TYPE_CHECKING:
    from kernport_llm.text.chat import Messages
    from kernport_llm.text.tokenizer import Tokenizer

BATCH = 16  # the most sequences that decode together

Stop = str | Sequence[str] | None


class Model:
    """A language model. Any number of threads and generators may use one at the same time."""

    def __init__(self, checkpoint: Checkpoint, device: str | kp.Device | None = None) -> None:
        self.config = checkpoint.config
        self.end_ids = checkpoint.end_ids
        #: The publisher's choices, which stand in for the options that a call leaves out.
        self.sampling = dict(checkpoint.sampling)
        self.device = kp.device(device or _place(checkpoint))
        self._runner = Runner(self.config, checkpoint.build_network())
        self._caches = CachePool(self.config, self.device)
        self._tokenizer = functools.cache(checkpoint.build_tokenizer)
        self._tensors = checkpoint.tensors
        self._source = checkpoint.tensors.path.absolute(), device and self.device.name

    @classmethod
    def load(
        cls,
        source: str | PathLike[str],
        quantize: str | None = None,
        device: str | kp.Device | None = None,
        context: int | None = None,
    ) -> Self:
        """Load a GGUF file, a folder of safetensors, or a model on the Hugging Face Hub.

        `quantize` names a format, or a mix such as "q4_k_m", to convert the matrices to. Without a
        `device`, the model goes to an accelerator that has room and kernels for it, if there is
        one. `context` replaces the model's own limit on the tokens in a sequence.
        """
        # A wrong argument fails before any download.
        mix = None if quantize is None else find_mix(quantize)
        if context is not None:
            context = whole_number("context", context, 1)
        if device is not None:
            device = kp.device(device)

        checkpoint = open_checkpoint(source)
        if mix is not None:
            checkpoint.tensors.quantize(mix, checkpoint.config.layers)
        config = replace(checkpoint.config, context=context or checkpoint.config.context)
        return cls(replace(checkpoint, config=config), device)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle names the model's files, so that processes share the pages that they map."""
        from kernport_llm.pickling import fingerprint, reopen

        (path, device), tensors = self._source, self._tensors
        arguments = path, tensors.mix and tensors.mix.name, device, self.context
        choices = {"end_ids": self.end_ids, "sampling": self.sampling}
        return reopen, (type(self), arguments, fingerprint(tensors)), choices

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its continuation may have together."""
        return self.config.context

    @property
    def tokenizer(self) -> "Tokenizer":
        """Built at first use, so that a model without a usable one still works by ids."""
        return self._tokenizer()

    def tokenize(self, text: str, add_special: bool = True) -> list[int]:
        """The ids of `text`, after a BOS token if `add_special` and the model wants one."""
        return self.tokenizer.encode(text, add_special)

    def generate(self, prompt: str, *, stop: Stop = None, **options: Unpack[Options]) -> Answer:
        """Yield the text that continues `prompt`, up to any of the `stop` strings.

        The other options are those of `generate_ids`.
        """
        ids = self.tokenizer.encode_prompt(prompt, context=self.context)
        return self._answer(ids, stop, options, continues=bool(prompt))

    def chat(
        self, messages: "Messages", *, stop: Stop = None, **options: Unpack[Options]
    ) -> Answer:
        """Yield the reply to `messages`, each a dict with a "role" and a "content"."""
        ids = self.tokenizer.encode_chat(messages, context=self.context)
        return self._answer(ids, stop, options, continues=False)

    def generate_ids(self, ids: TokenIds, **options: Unpack[Options]) -> Iterator[int]:
        """Yield the ids that follow `ids`, until an end token, `max_tokens` or a full context.

        The end token is not yielded. With `ignore_eos` it is a token like any other.
        """
        return self._continue(self._job(ids, options, self.end_ids))

    def generate_batch(
        self, prompts: Iterable[TokenIds], **options: Unpack[Options]
    ) -> list[list[int]]:
        """What `generate_ids` would give for each prompt alone, decoded together."""
        jobs = [self._job(ids, options, self.end_ids) for ids in prompts]
        waiting = sorted((job for job in jobs if job.limit), key=lambda job: len(job.prompt))
        for start in range(0, len(waiting), BATCH):
            self._continue_together(waiting[start : start + BATCH])
        return [job.answer for job in jobs]

    def logits(self, ids: TokenIds, start: int = 0) -> NDArray[np.float32]:
        """For each of `ids[start:]`, the logits of the token after it: (tokens, vocabulary)."""
        prompt, start = self._prompt(ids, spare=0), whole_number("start", start, 0)
        logits = np.empty((len(prompt[start:]), self.config.vocabulary), np.float32)
        with self._caches.borrow() as cache:
            cache.reserve(len(prompt), used=0)
            for chunk in chunks(prompt[:start]):
                self._runner.append(cache, chunk, outputs=0, total=len(prompt))
            for chunk, rows in zip(chunks(prompt[start:]), chunks(logits), strict=True):
                rows[:] = self._runner.append(cache, chunk, outputs=len(chunk), total=len(prompt))
        return logits

    def _prompt(self, ids: TokenIds, spare: int) -> NDArray[np.int32]:
        prompt = token_ids(ids, self.config.vocabulary)
        if len(prompt) + spare > self.context:
            raise ContextFull(
                f"the prompt has {len(prompt)} tokens, and the context of {self.context} "
                f"has room for a prompt of {self.context - spare}"
            )
        return prompt

    def _job(self, ids: TokenIds, options: Options, end_ids: frozenset[int]) -> Job:
        prompt = self._prompt(ids, spare=1)
        sampling: dict[str, Any] = dict(self.sampling)
        for name, value in options.items():
            if name not in Options.__annotations__:
                hint = unknown("option", name, Options.__annotations__)
                raise kp.DTypeError("stop applies to text, not to ids" if name == "stop" else hint)
            if name in Sampling.__annotations__ and value is not None:
                sampling[name] = value

        room, most = self.context - len(prompt), options.get("max_tokens", MAX_TOKENS)
        job = Job(prompt, Sampler(prompt, **sampling), end_ids, room, "context")
        if most is not None and whole_number("max_tokens", most, 0) < room:
            job.limit, job.reason = int(most), "max_tokens"
        if options.get("ignore_eos"):
            job.end_ids = frozenset()
        return job

    def _answer(self, ids: list[int], stop: Stop, options: Options, continues: bool) -> Answer:
        job = self._job(ids, options, self.end_ids | self.tokenizer.end_ids)
        return Answer(job, self._continue(job), self.tokenizer, stop_strings(stop), continues)

    def _continue(self, job: Job) -> Generator[int, None, None]:
        if job.finished:
            return
        with self._caches.borrow(keep=True) as cache:
            cache.reserve(job.room, used=len(cache.ids))
            logits = self._runner.read_prompt(cache, job.prompt)
            while job.advance(logits):
                yield job.answer[-1]
                if job.finished:
                    return
                logits = self._runner.append(cache, np.array(job.answer[-1:], np.int32), 1)[0]

    def _continue_together(self, jobs: list[Job]) -> None:
        cache = KVCache(self.config, self.device, len(jobs), max(job.room for job in jobs))
        for index, job in enumerate(jobs):
            with self._caches.borrow() as single:
                single.reserve(len(job.prompt), used=0)
                job.advance(self._runner.read_prompt(single, job.prompt))
                cache.take(index, single)
        while not all(job.finished for job in jobs):
            # A finished sequence keeps its place, and idles on one token at position 0.
            ids = np.array([[0 if job.finished else job.answer[-1]] for job in jobs], np.int32)
            starts = [0 if job.finished else len(job.prompt) + len(job.answer) - 1 for job in jobs]
            for job, (logits,) in zip(jobs, self._runner.feed(cache, ids, starts, 1), strict=True):
                if not job.finished:
                    job.advance(logits)


def _place(checkpoint: Checkpoint) -> str:
    formats = checkpoint.tensors.formats()
    # Their bytes are never asked for.
    matrices = [
        kp.Weights(format, (shape[0], shape[1]), bytes)
        for format, shape in {(format, shape[-2:]) for format, shape in formats}
        if len(shape) == 2
    ]
    nbytes = sum(kp.FORMATS[format].row_bytes(math.prod(shape)) for format, shape in formats)
    return device_for(nbytes, matrices) or "cpu"
