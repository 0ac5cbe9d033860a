"""Runs a function directly and through some passes, and requires the same of both."""

import numpy as np

from kernport_graph import trees
from kernport_graph.passes import PASSES, optimize
from kernport_graph.pool import Pool
from kernport_graph.sizes import Values
from kernport_graph.tracing import trace
from tests.helpers import nmse, normal


def frozen(array):
    array.flags.writeable = False
    return array


def constant(*shape, seed=1, dtype=np.float32):
    return frozen(normal(*shape, seed=seed, dtype=dtype))


def assert_agree(found, wanted, tolerance=1e-10):
    for one, other in zip(found, wanted, strict=True):
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        finite = np.isfinite(other.astype(np.float64))
        np.testing.assert_array_equal(one[~finite], other[~finite])
        assert nmse(one[finite], other[finite]) <= tolerance


def optimized(function, *arrays, passes=PASSES, tolerance=1e-10):
    """The calls that are left. The results, and what became of the arguments, are checked."""
    graph, _ = trace(function, trees.flatten((arrays, {}), []), arrays)
    graph = optimize(graph, passes=passes)
    ours, theirs = ([array.copy() for array in arrays] for _ in range(2))
    found = Pool(graph).run(ours, Values())
    with np.errstate(all="ignore"):
        trees.flatten(function(*theirs), wanted := [])
    assert_agree([*found, *ours], [*wanted, *theirs], tolerance)
    return graph.calls


def operations(function, *arrays, **options):
    return [call.operation for call in optimized(function, *arrays, **options)]
