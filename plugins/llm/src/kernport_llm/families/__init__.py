"""The families of models, each written against the core API alone."""

from collections.abc import Callable
from typing import Protocol

import kernport as kp
from kernport_llm.checkpoint import Config, Tensors
from kernport_llm.families.llama import Llama
from kernport_llm.families.step import Step


class Network(Protocol):
    def __call__(self, step: Step, cache: kp.Array, outputs: int) -> kp.Array:
        """Add the step's tokens to the cache, and give logits for the last `outputs` of them."""


FAMILIES: dict[str, Callable[[Config, Tensors], Network]] = {"llama": Llama}


def known_family(name: str) -> str:
    if name not in FAMILIES:
        raise kp.Unsupported(
            f"the model family {name!r} is not supported (supported: {', '.join(FAMILIES)})"
        )
    return name
