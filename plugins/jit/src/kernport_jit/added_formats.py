"""Block formats that plugins teach the kernels, through the hook `kernport_block_formats`."""

from functools import cache

import kernport as kp
from kernport.formats import find_format
from kernport.plugins import collect
from kernport_jit.kernels.formats import FORMATS, GROUP, BlockFormat


def has_kernels(name: str) -> bool:
    if name not in FORMATS:
        _add_formats()
    return name in FORMATS


@cache
def _add_formats() -> None:
    FORMATS.update({each.name: each for each in collect("kernport_block_formats", _check, FORMATS)})


def _check(offer: object) -> BlockFormat:
    if not isinstance(offer, BlockFormat):
        raise kp.DTypeError(f"{offer!r} is not an instance of kernport_jit.BlockFormat")
    stored = find_format(offer.name)
    found, wanted = (offer.groups * GROUP, offer.block_bytes), (stored.block, stored.block_bytes)
    if found != wanted:
        raise kp.ShapeError(f"a block of {offer.name} has (weights, bytes) {wanted}, not {found}")
    return offer
