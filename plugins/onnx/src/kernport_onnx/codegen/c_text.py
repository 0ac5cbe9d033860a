"""Fills the templates. A model's names reach C only through `_string` and `_enumerators`."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from importlib.resources import files
from itertools import accumulate
from string import Template
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

import kernport as kp
from kernport.export import Address, Export, Exporter, Region

Named: TypeAlias = Sequence[tuple[str, kp.Array]]

SOURCES = "model.h", "model.c", "plan.h", "main.c", "Makefile"

_INDENT = " " * 4
_LONGEST_NAME = 120


def sources(
    name: str,
    exporter: Exporter,
    export: Export,
    inputs: Named,
    outputs: Named,
) -> dict[str, bytes]:
    """The text files of a program whose identifiers all start with the name."""
    fields = {
        "name": name,
        "NAME": name.upper(),
        "target": exporter.name,
        "triple": exporter.triple,
        "check": exporter.check,
        "checksum": hex(_checksum(export.weights)),
        **{f"{region.name.lower()}_bytes": export.sizes[region] for region in Region},
        **_interface(name, "input", inputs, export.inputs),
        **_interface(name, "output", outputs, export.outputs),
        **_plan(name, export),
    }
    folder = files(__package__) / "templates"
    templates = {file: Template((folder / file).read_text("ascii")) for file in SOURCES}
    return {file: each.substitute(fields).encode("ascii") for file, each in templates.items()}


def _interface(name: str, kind: str, tensors: Named, places: list[Address]) -> dict[str, str]:
    return {
        f"{kind}_names": _lines(_enumerators(f"{name}_{kind}_", (key for key, _ in tensors))),
        f"{kind}s": _lines(_tensor(*each) for each in tensors),
        f"{kind}_places": _lines(map(_word, places)),
    }


def _plan(name: str, export: Export) -> dict[str, str]:
    launches = [launch for _, launch in export.launches]
    firsts = accumulate((len(launch.words) for launch in launches), initial=0)
    words = (word for launch in launches for word in launch.words)
    functions = dict.fromkeys(launch.function for launch in launches)
    return {
        "kernels": "\n".join(f"extern kernel {name}_{function};" for function in functions),
        "steps": _lines(
            f"{{{name}_{launch.function}, {launch.tasks}, {first}, "
            f"{_string(label[:_LONGEST_NAME])}}}"
            for (label, launch), first in zip(export.launches, firsts, strict=False)
        ),
        "arguments": _lines(", ".join(map(_word, each.words)) for each in launches if each.words),
        "addresses": textwrap.fill(
            " ".join(f"{at}," for at, word in enumerate(words) if isinstance(word, Address)),
            width=100,
            initial_indent=_INDENT,
            subsequent_indent=_INDENT,
        ),
    }


def _tensor(name: str, array: kp.Array) -> str:
    shape = f"(const int64_t[]){{{', '.join(map(str, array.shape))}}}" if array.ndim else "NULL"
    return f'{{{_string(name)}, "{array.dtype.name}", {array.ndim}, {shape}, {array.nbytes}}}'


def _word(word: int | Address) -> str:
    if isinstance(word, Address):
        return f"{word.region.name} + {word.offset}"
    return "INT64_MIN" if word == -(2**63) else str(word)  # C has no literal for that one.


def _lines(items: Iterable[str]) -> str:
    return "\n".join(f"{_INDENT}{item}," for item in items)


def _string(text: str) -> str:
    """An octal escape, unlike any other, cannot run on into what follows. `?` starts trigraphs."""
    escaped = re.sub(
        rb'[^ -~]|["\\?]', lambda m: b"\\%03o" % m[0][0], text.encode(errors="replace")
    )
    return f'"{escaped.decode()}"'


def _enumerators(prefix: str, names: Iterable[str]) -> list[str]:
    """Names that come out alike are told apart by their places, which no other can end with."""
    taken: dict[str, None] = {}
    for place, name in enumerate(names):
        plain = "_".join(re.findall("[A-Za-z0-9]+", name[:_LONGEST_NAME])).upper()
        taken[f"{plain}_{place}_" if plain in taken else plain] = None
    return [prefix.upper() + each for each in taken]


def _checksum(weights: NDArray[np.uint8]) -> int:
    """As model.c computes it."""
    words = weights.view(np.uint64)
    return int(words @ np.arange(1, 2 * words.size, 2, dtype=np.uint64))
