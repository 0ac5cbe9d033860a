"""The families of models. Plugins add theirs through the hook `kernport_families`."""

from collections.abc import Callable, Collection
from functools import partial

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


def families() -> list[Family]:
    """Our own come first, so that no plugin changes how their files are read."""
    taken = [family.name for family in _OWN]
    return [*_OWN, *collect("kernport_families", partial(_checked, [*_OWN]), taken)]


def find_family(name: str, names_of: Callable[[Family], Collection[str]]) -> Family:
    known: set[str] = set()
    for family in families():
        if name in names_of(family):
            return family
        known.update(names_of(family))
    raise kp.Unsupported(
        f"the model family {name!r} is not supported (supported: {', '.join(sorted(known))})"
    )


def _claims(*families: Family) -> set[str]:
    return {
        f"the {kind} {name!r}"
        for each in families
        for kind, names in [("model type", each.model_types), ("architecture", each.architectures)]
        for name in names
    }


def _checked(earlier: list[Family], offer: object) -> Family:
    """A subclass of an earlier family leaves that one its files, provided that it names others."""
    if not isinstance(offer, Family):
        raise kp.DTypeError(f"{offer!r} is not an instance of kernport_llm.families.Family")
    inherited = _claims(*(family for family in earlier if isinstance(offer, type(family))))
    claims = _claims(offer) - inherited or _claims(offer)
    for family in earlier:
        if shared := claims & _claims(family):
            raise kp.InvalidArgument(f"the family {family.name!r} already reads {min(shared)}")
    earlier.append(offer)
    return offer
