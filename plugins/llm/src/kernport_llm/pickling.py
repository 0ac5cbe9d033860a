"""Models travel between processes by the name of their files."""

import multiprocessing
import zlib
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import kernport as kp
from kernport_llm.checkpoint import Tensors
from kernport_llm.model import Model

_SAMPLE = 1024  # bytes of each tensor

Arguments = tuple[Path, str | None, str | None, int]  # of `Model.load`


def fingerprint(tensors: Tensors) -> int:
    """Tells one model from another, without reading either through."""
    return zlib.crc32(b"".join(tensor.data[:_SAMPLE] for tensor in tensors.listing()))


def reopen(kind: type[Model], arguments: Arguments, expected: int) -> Model:
    # A pool sends its workers the model with every task, and they should load it once.
    in_worker = multiprocessing.parent_process() is not None
    loaded = (_load_once if in_worker else _load)(kind, arguments, expected)
    model = object.__new__(kind)  # which shares all but the choices that the pickle then sets
    vars(model).update(vars(loaded))
    return model


def _load(kind: type[Model], arguments: Arguments, expected: int) -> Model:
    model = kind.load(*arguments)
    if fingerprint(model._tensors) != expected:
        raise kp.FileError(f"{arguments[0]} no longer holds the model that was pickled")
    return model


_load_once: Callable[..., Model] = lru_cache(maxsize=1)(_load)
