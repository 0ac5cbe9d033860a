"""A loaded language model, and the loop that generates with it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

import kernport as kp
from kernport_graph import jit
from kernport_llm.arguments import TokenIds, token_ids, whole_number
from kernport_llm.checkpoint import Checkpoint
from kernport_llm.families import FAMILIES
from kernport_llm.families.step import Step
from kernport_llm.files import open_checkpoint
from kernport_llm.kv_cache import CachePool, KVCache
from kernport_llm.sampling import MAX_TOKENS, Options, Sampler

if TYPE_CHECKING:
    from kernport_llm.text.chat import Messages
    from kernport_llm.text.tokenizer import Tokenizer

CHUNK = 512  # the most tokens in one pass, which bounds the memory for activations
HEADROOM = 128  # tokens reserved beyond a prompt, so that a short answer never moves the cache


class Model:
    """A language model. Any number of threads and generators may use one at the same time."""

    def __init__(self, checkpoint: Checkpoint, device: kp.Device) -> None:
        self.config = checkpoint.config
        self.end_ids = checkpoint.end_ids
        network = FAMILIES[self.config.family](self.config, checkpoint.tensors)
        checkpoint.tensors.refuse_leftovers()
        self._network = jit(network.__call__)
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

    def generate_ids(
        self,
        ids: TokenIds,
        *,
        max_tokens: int | None = MAX_TOKENS,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        ignore_eos: bool = False,
    ) -> Iterator[int]:
        """Yield the ids that follow `ids`, until an end token, `max_tokens` or a full context.

        The end token is not yielded. With `ignore_eos` it is a token like any other.
        """
        prompt = self._prompt(ids, spare=1)
        limit = self.context - len(prompt)
        if max_tokens is not None:
            limit = min(limit, whole_number("max_tokens", max_tokens, 0))
        sample = Sampler(temperature, top_k, top_p, seed)
        return self._continue(prompt, limit, sample, frozenset() if ignore_eos else self.end_ids)

    def logits(self, ids: TokenIds) -> NDArray[np.float32]:
        """For each of `ids`, the logits of the token after it: (tokens, vocabulary)."""
        prompt = self._prompt(ids, spare=0)
        logits = np.empty((len(prompt), self.config.vocabulary), np.float32)
        with self._caches.borrow() as cache:
            cache.reserve(len(prompt))
            for chunk, rows in zip(_chunks(prompt), _chunks(logits), strict=True):
                rows[:] = np.asarray(self._feed(cache, chunk, outputs=len(chunk)))
        return logits

    def _prompt(self, ids: TokenIds, spare: int) -> NDArray[np.int32]:
        prompt = token_ids(ids, self.config.vocabulary)
        if len(prompt) + spare > self.context:
            raise kp.InvalidArgument(
                f"the prompt has {len(prompt)} tokens, and the context of {self.context} "
                f"has room for a prompt of {self.context - spare}"
            )
        return prompt

    def _continue(
        self, ids: NDArray[np.int32], limit: int, sample: Sampler, end_ids: frozenset[int]
    ) -> Iterator[int]:
        with self._caches.borrow() as cache:
            cache.reserve(len(ids) + min(limit - 1, HEADROOM))
            for _ in range(limit):
                *earlier, last = _chunks(ids)
                for chunk in earlier:
                    self._feed(cache, chunk, outputs=0)
                token = sample(np.asarray(self._feed(cache, last, outputs=1))[0])
                if token in end_ids:
                    return
                yield token
                ids = np.array([token], np.int32)

    def _feed(self, cache: KVCache, ids: NDArray[np.int32], outputs: int) -> kp.Array:
        """One pass: add `ids` to the cache, and give logits for the last `outputs` of them."""
        length = cache.length + len(ids)
        cache.reserve(length)
        positions = np.arange(cache.length, length, dtype=np.int32)
        lengths = np.array([length], np.int32)
        step = Step(ids, positions, lengths, *self.config.rope.rotations(positions))
        logits = self._network(step, cache.array, outputs)
        cache.length = length
        return logits


def _chunks(rows: NDArray[Any]) -> list[NDArray[Any]]:
    return [rows[start : start + CHUNK] for start in range(0, len(rows), CHUNK)]
