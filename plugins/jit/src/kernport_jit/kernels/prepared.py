"""Weights in the layouts that kernels read, each made once and kept with its `Weights`."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import TypeVar

import numpy as np

import kernport as kp
from kernport_jit.isa import Isa
from kernport_jit.kernels import products
from kernport_jit.kernels.formats import FORMATS, BlockFormat
from kernport_jit.kernels.packing import Packing
from kernport_jit.language import Type
from kernport_jit.runtime.batch import Batch

T = TypeVar("T")


@cache
def packing_for(isa: Isa, kind: BlockFormat | Type) -> Packing:
    return isa.quantized_packing(kind) if isinstance(kind, BlockFormat) else isa.float_packing(kind)


def packing_of(batch: Batch, w: kp.Weights) -> Packing:
    return packing_for(batch.isa, FORMATS[w.format])


def once(batch: Batch, w: kp.Weights, key: Hashable, make: Callable[[Batch], T]) -> T:
    """What `make` launches into being, in a batch of its own, which no recording repeats."""

    def prepare() -> T:
        result = make(now := Batch(batch.library))
        now.replay()
        return result

    return w.prepared(key, prepare)


def pack(batch: Batch, packing: Packing, matrices: kp.Array, columns: int) -> kp.Array:
    """(..., rows, bytes) as (..., panels, bytes)."""
    panels = -(-matrices.shape[-2] // packing.lanes)
    packed = batch.temporary((*matrices.shape[:-2], panels, packing.panel_bytes(columns)), np.uint8)
    tasks, cost = packed.size // packed.shape[-1], packed.nbytes * 0.2
    batch.launch(products.pack_panel, tasks, cost, packing, matrices, columns, packed)
    return packed


def panel_offsets(packed: kp.Array) -> kp.Array:
    return np.arange(packed.shape[-2]) * packed.strides[-2]


def panels(
    batch: Batch, packing: Packing, weights: Sequence[kp.Weights]
) -> tuple[kp.Array, kp.Array]:
    """The first matrix, packed, and the offset from there of each panel of them all."""

    def packed(w: kp.Weights) -> kp.Array:
        return once(batch, w, packing, lambda now: pack(now, packing, w.data, w.shape[1]))

    matrices = [packed(w) for w in weights]
    offsets = [batch.distance(matrices[0], each) + panel_offsets(each) for each in matrices]
    return matrices[0], np.concatenate(offsets)
