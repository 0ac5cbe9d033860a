"""Ensembles of decision trees. All rows descend all trees together, one level at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

import kernport as kp
from kernport import Array
from kernport.errors import unknown
from kernport_onnx.lowering.host import in_numpy
from kernport_onnx.lowering.ml.scores import (
    TRANSFORMS,
    class_labels,
    in_blocks,
    transformed,
    with_opposite,
)
from kernport_onnx.lowering.registry import lowers
from kernport_onnx.nodes import Node

#: These two are in the order by which TreeEnsemble numbers them.
_AGGREGATES = "AVERAGE", "SUM", "MIN", "MAX"
_TESTS = {
    "BRANCH_LEQ": np.less_equal,
    "BRANCH_LT": np.less,
    "BRANCH_GTE": np.greater_equal,
    "BRANCH_GT": np.greater,
    "BRANCH_EQ": np.equal,
    "BRANCH_NEQ": np.not_equal,
}
_MEMBER = len(_TESTS)


@dataclass
class _Forest:
    """A place below 0 is a leaf, whose number is the place's complement."""

    roots: Array
    #: For each node: its feature, test and threshold, where NaN goes, and its false and true child.
    features: Array
    tests: Array
    thresholds: Array
    missing_is_true: Array
    children: Array
    #: For each vote: its leaf, its target and its weight.
    leaves: Array
    targets: Array
    weights: Array
    target_count: int
    #: What the tests of membership accept, as `node + 1j * value`.
    members: Any = ()

    def __post_init__(self) -> None:
        if not 0 <= self.targets.min(initial=0) <= self.targets.max(initial=0) < self.target_count:
            raise kp.FormatError(f"a leaf votes for none of its {self.target_count} targets")
        if self.features.min(initial=0) < 0 or not self._tests_in_use <= {*range(_MEMBER + 1)}:
            raise kp.FormatError("a node has a negative feature or an unknown mode")

    def scores(self, x: Array, aggregate: str) -> Array:
        if aggregate not in _AGGREGATES:
            raise kp.InvalidArgument(unknown("aggregate_function", aggregate, _AGGREGATES))
        width = len(self.roots) * self._votes[2].max()
        return in_blocks(lambda rows: self._tally(self._descend(rows), aggregate), x, width)

    @cached_property
    def _tests_in_use(self) -> set[int]:
        return {*np.unique(self.tests).tolist()}

    @cached_property
    def _votes(self) -> tuple[Array, Array, Array]:
        """The votes in the order of their leaves; and for each leaf, its first one and how many."""
        count = ~min(self.children.min(initial=-1), self.roots.min(initial=-1)) + 1
        counts = np.bincount(self.leaves, minlength=count)
        return self.leaves.argsort(kind="stable"), counts.cumsum() - counts, counts

    def _descend(self, x: Array) -> Array:
        """The leaf that each row reaches in each tree."""
        places = np.tile(self.roots, len(x))
        moving = np.flatnonzero(places >= 0)
        for _ in range(len(self.features) + 1):
            if not moving.size:
                return ~places.reshape(len(x), len(self.roots))
            nodes = places[moving]
            is_true = self._test(nodes, x[moving // len(self.roots), self.features[nodes]])
            places[moving] = nodes = self.children.take(2 * nodes + is_true)
            moving = moving[nodes >= 0]
        raise kp.FormatError("one of its trees has a cycle")

    def _test(self, nodes: Array, values: Array) -> Array:
        is_true = np.zeros(len(nodes), bool)
        for test in self._tests_in_use:
            if test == _MEMBER:
                passes = np.isin(_pairs(nodes, values), self.members)
            else:
                passes = [*_TESTS.values()][test](values, self.thresholds[nodes])
            is_true |= (
                passes if len(self._tests_in_use) == 1 else passes & (self.tests[nodes] == test)
            )
        missing = np.isnan(values)
        is_true[missing] = self.missing_is_true[nodes[missing]]
        return is_true

    def _tally(self, leaves: Array, aggregate: str) -> Array:
        order, starts, counts = self._votes
        shape, size = (len(leaves), self.target_count), len(leaves) * self.target_count
        rows = np.repeat(np.arange(len(leaves)), counts[leaves].sum(1))
        starts, counts = starts[leaves.ravel()], counts[leaves.ravel()]
        votes = order[np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(len(rows))]
        cells, weights = rows * self.target_count + self.targets[votes], self.weights[votes]
        if aggregate in ("SUM", "AVERAGE"):
            sums = np.bincount(cells, weights, size).reshape(shape)
            return sums / (len(self.roots) if aggregate == "AVERAGE" else 1)
        scores = np.zeros(size)
        scores[cells] = weights
        (np.minimum if aggregate == "MIN" else np.maximum).at(scores, cells, weights)
        return scores.reshape(shape)


def _pairs(nodes: Array, values: Array) -> Array:
    return np.stack([nodes, values], 1).astype(float).view(complex)[:, 0]


def _integers(tables: Mapping[str, Any], name: str) -> Array:
    return np.array(tables.get(name, ()), np.int64)


def _floats(tables: Mapping[str, Any], name: str) -> Array:
    return np.array(tables.get(f"{name}_as_tensor", tables.get(name, ())), float).ravel()


def _missing_is_true(tables: Mapping[str, Any]) -> Array:
    flags = tables.get("nodes_missing_value_tracks_true")
    return np.array(flags or [0] * len(tables["nodes_modes"]), bool)


def _by_ids(tables: Mapping[str, Any], votes: str, target_count: int) -> _Forest:
    """The older operators list leaves among the nodes, and name each by its tree and its id."""
    trees, modes = _integers(tables, "nodes_treeids"), np.array(tables["nodes_modes"])
    keys = (trees << 32) + _integers(tables, "nodes_nodeids")
    order, is_leaf = keys.argsort(), modes == "LEAF"
    tests = np.select([modes == name for name in _TESTS], range(len(_TESTS)), -1)

    def find(trees: Array, nodes: Array) -> Array:
        wanted = (trees << 32) + nodes
        found = order.take(keys.searchsorted(wanted, sorter=order), mode="clip")
        if (keys[found] != wanted).any():
            raise kp.FormatError("it names a node that its tree lacks")
        return found

    splits = ~is_leaf
    places = np.where(is_leaf, ~(is_leaf.cumsum() - 1), splits.cumsum() - 1)
    children = [
        places[find(trees[splits], _integers(tables, f"nodes_{side}nodeids")[splits])]
        for side in ("false", "true")
    ]
    voters = find(_integers(tables, f"{votes}_treeids"), _integers(tables, f"{votes}_nodeids"))
    counts = is_leaf[voters]  # Old converters gave votes to other nodes too.
    return _Forest(
        places[np.unique(trees, return_index=True)[1]],
        _integers(tables, "nodes_featureids")[splits],
        tests[splits],
        _floats(tables, "nodes_values")[splits],
        _missing_is_true(tables)[splits],
        np.stack(children, 1),
        ~places[voters[counts]],
        _integers(tables, f"{votes}_ids")[counts],
        _floats(tables, f"{votes}_weights")[counts],
        target_count,
    )


_NODES = """
    nodes_falsenodeids nodes_featureids nodes_hitrates nodes_missing_value_tracks_true nodes_modes
    nodes_truenodeids
"""
_BY_IDS = f"""
    {_NODES} nodes_hitrates_as_tensor nodes_nodeids nodes_treeids nodes_values
    nodes_values_as_tensor base_values base_values_as_tensor
    {{0}}_ids {{0}}_nodeids {{0}}_treeids {{0}}_weights {{0}}_weights_as_tensor
"""


@lowers("ai.onnx.ml.TreeEnsembleRegressor", attributes=_BY_IDS.format("target"))
def tree_regressor(
    x: Array,
    *,
    aggregate_function: str = "SUM",
    n_targets: int = 1,
    post_transform: str = "NONE",
    node: Node,
    **tables: Any,
) -> Any:
    forest, base = _by_ids(tables, "target", n_targets), _floats(tables, "base_values")

    def predict(x: Array) -> Array:
        scores = forest.scores(x, aggregate_function)
        return transformed(scores + base if base.size else scores, post_transform)

    return in_numpy(node, predict, x)


@lowers("ai.onnx.ml.TreeEnsembleClassifier", attributes=_BY_IDS.format("class"))
def tree_classifier(
    x: Array,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    node: Node,
    **tables: Any,
) -> Any:
    """Of two classes, converters score only the second, mostly under the first one's number."""
    labels = class_labels(classlabels_int64s, classlabels_strings)
    forest, base = _by_ids(tables, "class", len(labels)), _floats(tables, "base_values")
    voted = np.unique(forest.targets)
    is_probability = post_transform in ("NONE", "PROBIT") and (forest.weights >= 0).all()

    def classify(x: Array) -> tuple[Array, Array]:
        scores = ranks = forest.scores(x, "SUM") + (base if base.size else 0)
        if len(labels) == 2 and len(voted) == 1:
            ranks = with_opposite(scores[:, voted], is_probability)
            scores = ranks if voted[0] == 0 else scores
        # Votes that tie in the model's own precision are a tie, which the first class wins.
        return labels[ranks.astype(np.float32).argmax(1)], transformed(scores, post_transform)

    return in_numpy(node, classify, x)


@lowers(
    "ai.onnx.ml.TreeEnsemble",
    attributes=f"{_NODES} nodes_falseleafs nodes_trueleafs nodes_splits membership_values"
    " leaf_targetids leaf_weights tree_roots",
)
def tree_ensemble(
    x: Array,
    *,
    aggregate_function: int = 1,
    n_targets: int = 1,
    post_transform: int = 0,
    node: Node,
    **tables: Any,
) -> Any:
    children = [  # A leaf's flag of 1 makes the complement.
        _integers(tables, f"nodes_{side}nodeids") ^ -_integers(tables, f"nodes_{side}leafs")
        for side in ("false", "true")
    ]
    tests, values = _integers(tables, "nodes_modes"), _floats(tables, "membership_values")
    ends, targets = np.isnan(values), _integers(tables, "leaf_targetids")
    owners = np.flatnonzero(tests == _MEMBER)[ends.cumsum()[~ends]]
    forest = _Forest(
        _integers(tables, "tree_roots"),
        _integers(tables, "nodes_featureids"),
        tests,
        _floats(tables, "nodes_splits"),
        _missing_is_true(tables),
        np.stack(children, 1),
        np.arange(len(targets)),
        targets,
        _floats(tables, "leaf_weights"),
        n_targets,
        _pairs(owners, values[~ends]),
    )
    aggregate, transform = _AGGREGATES[aggregate_function], [*TRANSFORMS][post_transform]
    return in_numpy(node, lambda x: transformed(forest.scores(x, aggregate), transform, x.dtype), x)
