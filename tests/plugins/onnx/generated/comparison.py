"""Runs a generated node in kernport and in onnxruntime, and compares the results."""

import warnings
from collections import defaultdict
from contextlib import contextmanager

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

from kernport_onnx import InferenceSession
from tests.plugins.onnx.generated.drawing import Draw, kind_of
from tests.plugins.onnx.generated.models import (
    build,
    feed_of,
    fit_one_model,
    inputs_of,
    model_of,
    type_of,
)
from tests.plugins.onnx.generated.schemas import dtype_named

onnxruntime.set_default_logger_severity(4)

GENERATORS = {}
#: For each operator, where onnxruntime departs from the spec, and what is right there.
DEPARTURES = defaultdict(list)

RUNS = 3
MOST_ATTEMPTS = 200
#: Relative and absolute. Narrower floats are only ever rounded to, and must be equal.
TOLERANCES = {"float64": 1e-10, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


def generates(*operators):
    """Declare `generator(draw)`, which returns `draw.node(...)`."""

    def register(generator):
        assert GENERATORS.keys().isdisjoint(operators)
        GENERATORS.update(dict.fromkeys(operators, generator))
        return generator

    return register


def departs(*operators, right=None):
    """Declare `applies(node)`, whose docstring says how onnxruntime departs from the spec there.

    `right(node)` gives the list of outputs instead. Without it, such nodes are not compared.
    """

    def register(applies):
        assert applies.__doc__, "a departure needs its reason"
        for operator in operators:
            DEPARTURES[operator].append((applies, right))
        return applies

    return register


def by_reference(node):
    """A judge only for what kernport lowers, as it would otherwise be compared with itself."""
    feeds = inputs_of(node)
    model = build(node, {name: type_of(x) for name, x in feeds.items()}, {})
    results = ReferenceEvaluator(model).run(None, feeds)
    return [x if isinstance(x, list) else np.asarray(x) for x in results]


def by_onnxruntime(node):
    """The outputs, or None if it refuses. Types that NumPy lacks cannot be fed or fetched."""
    constants = {name: x for name, x in inputs_of(node).items() if _is_foreign(x)}
    feeds = {name: x for name, x in inputs_of(node).items() if name not in constants}
    model = build(node, {name: type_of(x) for name, x in feeds.items()}, constants)
    try:
        session, foreign = _peer(model), {}
        for at, output in enumerate(session.get_outputs()):
            if output.type.startswith("tensor") and _is_foreign(dtype_named(output.type[7:-1])):
                foreign[at], model.graph.output[at].name = dtype_named(output.type[7:-1]), f"z{at}"
                model.graph.node.append(
                    onnx.helper.make_node("Cast", [output.name], [f"z{at}"], to=1)
                )
        session = _peer(model) if foreign else session
        results = session.run(None, {name: feed_of(x) for name, x in feeds.items()})
    except Exception as error:
        if type(error).__module__.startswith("onnxruntime") or type(error) is RuntimeError:
            return None
        raise
    return [x.astype(foreign[at]) if at in foreign else x for at, x in enumerate(results)]


def check(operator, seed):
    """Compare the runs of one session, on the seed's first node that onnxruntime takes."""
    for attempt in range(MOST_ATTEMPTS):
        draws = [Draw(operator, (seed, attempt), run) for run in range(RUNS)]
        nodes = [*map(GENERATORS[operator], draws)]
        runs = [(node, judged(node)) for node in nodes if fit_one_model(nodes[0], node)]
        if runs := [(node, wanted) for node, wanted in runs if wanted is not None]:
            break
    else:
        raise AssertionError(f"onnxruntime took none of {MOST_ATTEMPTS} nodes of {operator}")
    model, feeds = model_of([node for node, _ in runs], draws[0])
    with _noting(lambda: onnx.printer.to_text(model)[:2000]):
        session = InferenceSession(model)
        for at, ((node, wanted), fed) in enumerate(zip(runs, feeds, strict=True)):
            with _noting(lambda at=at, node=node: f"in run {at}, of {node.inputs!r:.2000}"):
                found = session.run(None, fed)
                if node.compare:
                    node.compare(found, wanted)
                else:
                    assert_same(found, wanted, node.slack, node.off_by)


def assert_same(found, wanted, slack=1, off_by=0):
    assert type(found) is type(wanted), f"{type(found)} is no {type(wanted)}"
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys()
        found, wanted = (np.float32([each[key] for key in wanted]) for each in (found, wanted))
    if isinstance(wanted, list):
        assert len(found) == len(wanted), f"{len(found)} items, not {len(wanted)}"
        for ours, theirs in zip(found, wanted, strict=True):
            assert_same(ours, theirs, slack, off_by)
    elif wanted is not None:
        kinds = [f"{x.dtype}{[*x.shape]}" for x in (found, wanted)]
        assert kinds[0] == kinds[1], f"{kinds[0]} is no {kinds[1]}"
        rtol = TOLERANCES.get(wanted.dtype.name, 0) * slack
        if kind_of(wanted.dtype) == "f" or (off_by and kind_of(wanted.dtype) in "iu"):
            with np.errstate(all="ignore"):
                found, wanted = found.astype(float), wanted.astype(float)
                np.testing.assert_allclose(found, wanted, rtol, rtol or off_by)
        else:
            np.testing.assert_array_equal(found, wanted)


def judged(node):
    """The right outputs, or None if the node is not to be compared."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        for applies, right in DEPARTURES[node.operator]:
            if applies(node):
                return right and right(node)
        return by_onnxruntime(node)


def _peer(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def _is_foreign(value):
    dtype = getattr(value, "dtype", value)
    return isinstance(dtype, np.dtype) and dtype.type.__module__ != "numpy"


@contextmanager
def _noting(describe):
    try:
        yield
    except Exception as error:
        error.add_note(describe())
        raise
