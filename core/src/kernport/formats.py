"""Storage formats: GGUF's, whose bytes `gguf.quants` defines, and those that plugins add."""

from collections.abc import Callable
from functools import cache, partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernport.errors import DTypeError, InvalidArgument, ShapeError, unknown


class Format(NamedTuple):
    """A row is a sequence of blocks, each holding `block` weights in `block_bytes` bytes."""

    name: str
    #: Its number in GGUF files, or None if they cannot hold it.
    ggml_type: int | None
    block: int
    block_bytes: int
    #: For a plugin's format: from (blocks, block_bytes) bytes to (blocks, block) float32, and back.
    decode: Callable[[NDArray[Any]], NDArray[Any]] | None = None
    encode: Callable[[NDArray[Any]], NDArray[Any]] | None = None

    def row_bytes(self, columns: int) -> int:
        if columns % self.block:
            raise ShapeError(f"{self.name} needs a multiple of {self.block} columns, not {columns}")
        return columns // self.block * self.block_bytes


class _Formats(dict[str, Format]):
    """Lists GGUF's formats, and gives a plugin's too when asked for it by name."""

    def __missing__(self, name: str) -> Format:
        return added_formats()[name]


# Stated here because importing gguf takes longer than loading a small model.
FORMATS = _Formats(
    (format.name, format)
    for format in [
        Format("f32", 0, 1, 4),
        Format("f16", 1, 1, 2),
        Format("bf16", 30, 1, 2),
        Format("q4_0", 2, 32, 18),
        Format("q4_1", 3, 32, 20),
        Format("q5_0", 6, 32, 22),
        Format("q5_1", 7, 32, 24),
        Format("q8_0", 8, 32, 34),
        Format("q2_k", 10, 256, 84),
        Format("q3_k", 11, 256, 110),
        Format("q4_k", 12, 256, 144),
        Format("q5_k", 13, 256, 176),
        Format("q6_k", 14, 256, 210),
        Format("iq1_s", 19, 256, 50),
        Format("iq1_m", 29, 256, 56),
        Format("iq2_xxs", 16, 256, 66),
        Format("iq2_xs", 17, 256, 74),
        Format("iq2_s", 22, 256, 82),
        Format("iq3_xxs", 18, 256, 98),
        Format("iq3_s", 21, 256, 110),
        Format("iq4_nl", 20, 32, 18),
        Format("iq4_xs", 23, 256, 136),
        Format("tq1_0", 34, 256, 54),
        Format("tq2_0", 35, 256, 66),
        Format("mxfp4", 39, 32, 17),
        Format("nvfp4", 40, 64, 36),
    ]
)

# Plain integers have no scale, so no model file stores weights as them.
_KNOWN = FORMATS | {"i8": Format("i8", 24, 1, 1)}
_NUMBERED = {format.ggml_type: format for format in FORMATS.values()}


def find_format(name: str) -> Format:
    key = str(name).lower()
    if format := _KNOWN.get(key) or added_formats().get(key):
        return format
    raise InvalidArgument(unknown("format", name, _KNOWN | added_formats()))


def format_numbered(ggml_type: int) -> Format | None:
    """The format of weights that has this number in GGUF files."""
    if format := _NUMBERED.get(ggml_type):
        return format
    return next((each for each in added_formats().values() if each.ggml_type == ggml_type), None)


@cache
def added_formats() -> dict[str, Format]:
    """What plugins offer through the hook `kernport_formats`."""
    from kernport.plugins import collect

    check = partial(_check_format, {each.ggml_type: each.name for each in _KNOWN.values()})
    return {each.name: each for each in collect("kernport_formats", check, _KNOWN)}


def _check_format(owners: dict[int | None, str], offer: object) -> Format:
    """`owners` has the name of the format that each ggml type is taken by."""
    if not isinstance(offer, Format) or not callable(offer.decode):
        raise DTypeError(f"{offer!r} is not a kernport.Format with a decode function")
    name, number, sizes = offer.name, offer.ggml_type, (offer.block, offer.block_bytes)
    if name != str(name).lower() or not all(isinstance(x, Integral) and x > 0 for x in sizes):
        raise InvalidArgument(f"{name!r} needs a name in lower case and whole sizes of 1 or more")
    if number is not None and owners.setdefault(number, name) != name:
        raise InvalidArgument(f"{owners[number]} already has the ggml type {number}")
    with np.errstate(all="ignore"):
        data = np.zeros((2, offer.block_bytes), np.uint8)
        if offer.encode:
            found = offer.encode(np.ones((2, offer.block), np.float32))
            if found.size != data.size or found.dtype.kind not in "iu":
                raise ShapeError(f"the encode of {name} must give {sizes[1]} bytes for a block")
            data = found.astype(np.uint8).reshape(data.shape)
        if np.size(offer.decode(data)) != 2 * offer.block:
            raise ShapeError(f"the decode of {name} must give {sizes[0]} values for a block")
    return offer


#: The formats that `gguf.quants` can write.
WRITABLE = "f32", "f16", "bf16", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "tq1_0", "tq2_0", "mxfp4"
