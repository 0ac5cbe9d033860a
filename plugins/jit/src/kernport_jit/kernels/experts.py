"""Sorts rows by the expert that each has chosen, so that a tile's rows share their weights."""

import numpy as np

import kernport as kp
from kernport_jit.kernel import Kernel
from kernport_jit.kernels.indices import as_words, read_index
from kernport_jit.language import Array, Value, Var, ceil_div, loop, require
from kernport_jit.runtime.batch import Batch


@Kernel
def sort_rows(
    _task: Value, choices: Array, next_place: Array, rows: Array, experts: Array, places: Array
) -> None:
    """A counting sort, in which each expert starts a new tile. Spare places repeat row 0."""
    height, counts, sorted_rows = rows.shape[1], next_place.data, rows.data
    for expert in loop(next_place.shape[0]):
        counts[expert] = 0
    for row in loop(places.shape[0]):
        choice = read_index(choices, row)
        require((choice >= 0) & (choice < next_place.shape[0]))
        counts[choice] += 1
    for tile in loop(rows.shape[0]):
        experts.data[tile] = 0
        for index in loop(height):
            sorted_rows[tile * height + index] = 0

    first = Var(0)
    for expert in loop(next_place.shape[0]):
        stop = first.value + ceil_div(counts[expert], height)
        for tile in loop(first.value, stop):
            experts.data[tile] = expert
        counts[expert], first.value = first.value * height, stop
    for row in loop(places.shape[0]):
        choice = read_index(choices, row)
        places.data[row], sorted_rows[counts[choice]] = counts[choice], row
        counts[choice] += 1


def into_tiles(
    batch: Batch, choices: kp.Array, experts: int, height: int
) -> tuple[kp.Array, kp.Array, kp.Array]:
    """Each tile's rows, each tile's expert, and where each row has gone."""
    tiles = (choices.size + experts * (height - 1)) // height
    shapes = (experts,), (tiles, height), (tiles,), (choices.size,)
    counts, rows, chosen, places = (batch.temporary(shape, np.int64) for shape in shapes)
    batch.launch(sort_rows, 1, choices.size * 4, as_words(choices), counts, rows, chosen, places)
    return rows, chosen, places
