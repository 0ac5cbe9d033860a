"""The families of models. Plugins add theirs through the hook `kernport_families`."""

from collections.abc import Callable, Collection, Iterator

import kernport as kp
from kernport.plugins import collect
from kernport_llm.families.baichuan import Baichuan
from kernport_llm.families.family import Family
from kernport_llm.families.gemma import Gemma3
from kernport_llm.families.glm import ChatGlm, Glm, Glm4
from kernport_llm.families.gpt2 import Gpt2
from kernport_llm.families.llama import Llama, Mistral, SmolLM3
from kernport_llm.families.phi import Phi3
from kernport_llm.families.qwen import Qwen2, Qwen3, Qwen3Moe
from kernport_llm.families.step import Network

__all__ = ["Family", "Network", "families", "find_family"]

_OWN = (
    *(Baichuan(), ChatGlm(), Gemma3(), Glm(), Glm4(), Gpt2(), Llama(), Mistral()),
    *(Phi3(), Qwen2(), Qwen3(), Qwen3Moe(), SmolLM3()),
)


def families() -> Iterator[Family]:
    """Our own come first, so that no plugin changes how their files are read."""
    yield from _OWN
    yield from collect("kernport_families", _checked)


def find_family(name: str, names_of: Callable[[Family], Collection[str]]) -> Family:
    known: set[str] = set()
    for family in families():
        if name in names_of(family):
            return family
        known.update(names_of(family))
    raise kp.Unsupported(
        f"the model family {name!r} is not supported (supported: {', '.join(sorted(known))})"
    )


def _checked(offer: object) -> Family:
    if not isinstance(offer, Family):
        raise kp.DTypeError(f"{offer!r} is not an instance of kernport_llm.families.Family")
    if offer.name in (family.name for family in _OWN):
        raise kp.InvalidArgument(f"another family is already named {offer.name!r}")
    return offer
