"""`@jit` against the plain function, on random programs with dtypes, state and aliases."""

from contextlib import suppress

import numpy as np
import pytest

import kernport as kp
from kernport_graph import jit
from tests.plugins.graph import programs
from tests.plugins.graph.programs import Inexact, World

VARYING = {name: {0: "n"} for name in "abc"}


def state_of(world, arguments):
    names = world.names
    captured = names["self"].w, names["TABLE"]["w"], names["vector"], names["matrix"]
    return [*arguments[1:4], *captured, names["hidden"], names["swapped"]]


def assert_same(found, wanted, is_rounded=False):
    found, wanted = np.asarray(found), np.asarray(wanted)
    assert (found.dtype.name, found.shape) == (wanted.dtype.name, wanted.shape)
    if wanted.dtype.kind in "fV":
        tolerance = programs.tolerance(wanted.dtype.name) * is_rounded
        np.testing.assert_allclose(found.astype(float), wanted.astype(float), tolerance, tolerance)
    else:
        np.testing.assert_array_equal(found, wanted)


@np.errstate(all="ignore")
def check(seed):
    """Gives whether the program has a graph."""
    lines, checked, rounded = programs.write(seed)
    ours, theirs = World(seed), World(seed)
    fast, plain = (
        jit(ours.define(lines), varying=VARYING if seed % 2 else None),
        theirs.define(checked),
    )
    for _ in range(5):
        given, mirrored = ours.arguments(), theirs.arguments()
        try:
            wanted = np.errstate(over="raise")(plain)(*mirrored)
        except (Inexact, ArithmeticError, IndexError, TypeError, ValueError):
            break
        try:
            found = fast(*given)
            for at, pair in enumerate(zip(found, wanted, strict=True)):
                assert_same(*pair, is_rounded=at >= len(found) - rounded)
            for pair in zip(state_of(ours, given), state_of(theirs, mirrored), strict=True):
                assert_same(*pair)
        except Exception as fault:
            if "out of bounds for" in str(fault) and "np.where" in "".join(lines):
                break  # NumPy wraps such a number without a word.
            fault.add_note(
                programs.source(lines) + str([x.dtype.name for x in state_of(ours, given)])
            )
            raise
        ours.change()
        theirs.change()
    with suppress(Exception):
        return bool(fast.graph(*given))
    return False


def test_jitted_programs_give_what_plain_ones_give(search):
    have_graphs = []
    with kp.using("fallback"):
        search(lambda seed: have_graphs.append(check(seed)), 400)
    assert np.mean(have_graphs) > 0.75


@pytest.mark.slow
def test_so_do_they_with_compiled_kernels(search):
    search(check, 300)
