"""Attention by online softmax, in memory that does not grow with the square of the length."""

from typing import Any

import numpy as np

import kernport as kp
from kernport_jit.kernels import attend_few, attend_many
from kernport_jit.kernels.elementwise import dense_rows
from kernport_jit.kernels.indices import as_words
from kernport_jit.runtime.batch import Batch


def attention(
    batch: Batch,
    q: kp.Array,
    k: kp.Array,
    v: kp.Array,
    causal: bool,
    mask: kp.Array | None,
    scale: float,
    lengths: kp.Array | None,
    window: int | None,
    soft_cap: float | None,
    out: kp.Array,
) -> None:
    q, k, v = (dense_rows(batch, x) for x in (q, k, v))
    (entries, heads, tokens, _), (_, groups, keys, _) = q.shape, k.shape
    if mask is not None:
        mask = np.broadcast_to(mask, (entries, heads, tokens, keys))
    lengths = as_words(np.full(entries, keys, np.int64) if lengths is None else lengths)
    behind = min(window or keys + tokens, keys + tokens)
    sight = behind, 1 if causal else behind
    arguments: Any = q, k, v, mask, lengths, *sight, scale, soft_cap or 0.0
    products = (q.size + out.size) * min(keys, sum(sight))
    sharing, run = tokens * heads // groups, attend_many.run_length(batch.isa)

    if sharing >= (run // 2 if tokens == 1 else min(batch.isa.lanes, run // 2)):
        tasks = entries * groups * -(-sharing // run)
        batch.launch(attend_many.attend_many, tasks, products / 32, *arguments, out)
        return
    together = -(-sharing // -(-sharing // batch.isa.queries_together))
    parts = -(-keys // attend_few.KEYS_PER_TASK)
    partial = batch.temporary(
        (entries, heads, tokens, parts, attend_few.part_size(out, batch.isa)), "f"
    )
    tasks = entries * groups * -(-sharing // together) * parts
    batch.launch(attend_few.attend_few, tasks, products / 16, (together,), *arguments, partial)
    batch.launch(attend_few.merge_parts, out.size // out.shape[3], partial.size * 0.2, partial, out)
