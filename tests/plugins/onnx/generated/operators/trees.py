"""Ensembles of decision trees."""

import operator

import numpy as np

from tests.plugins.onnx.generated import departs, generates
from tests.plugins.onnx.generated.operators.classical import (
    TRANSFORMS,
    TREES,
    distinct,
    floats,
    labels,
    ml,
    rows,
    scores_one_class,
    transform,
    transform_of,
)

TESTS = [f"BRANCH_{each}" for each in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
COMPARISONS = operator.le, operator.lt, operator.ge, operator.gt, operator.eq, operator.ne


def _tree(draw, width, tests, least=0):
    """A tree's nodes, each after its parent. A leaf is None."""
    nodes = [None]
    for _ in range(draw.integer(least, 6)):
        split = {
            "featureids": draw.integer(0, width - 1),
            "modes": draw.choice(tests),
            "values": draw.integer(-6, 6) / 2,
            "missing_value_tracks_true": draw.integer(0, 1),
            "truenodeids": len(nodes) + (order := draw.integer(0, 1)),
            "falsenodeids": len(nodes) + 1 - order,
        }
        nodes[draw.choice([at for at, node in enumerate(nodes) if node is None])] = split
        nodes += [None, None]
    return nodes


def _columns(prefix, records):
    return {f"{prefix}_{key}": [each[key] for each in records] for key in records[0]}


def _features(draw, constraint):
    x = rows(draw, constraint)
    return draw.array(x.shape, x.dtype, edges=[np.nan, 1] * (x.dtype.kind == "f"))


@generates(*ml("TreeEnsembleRegressor", "TreeEnsembleClassifier"))
def trees_by_ids(draw):
    classifies = draw.has("class_ids")
    x, count = _features(draw, "T1" if classifies else "T"), draw.integer(1 + classifies, 4)
    tests, low = draw.choice([TESTS, [draw.choice(TESTS)]]), draw.choice([0, -0.3])
    voted = [draw.integer(0, 1)] if classifies and count == 2 and draw.chance(0.8) else range(count)
    leaf = dict.fromkeys(["featureids", "truenodeids", "falsenodeids"], 0)
    leaf |= {"modes": "LEAF", "values": 0.0, "missing_value_tracks_true": 0}
    nodes, votes = [], []
    for tree in range(draw.integer(1, 4)):
        for at, split in enumerate(_tree(draw, x.shape[-1], tests)):
            place = {"treeids": tree, "nodeids": at}
            nodes.append((split or leaf) | place)
            targets = [] if split else draw.choice([voted, [draw.choice(voted)]])
            votes += [place | {"ids": n, "weights": draw.uniform(low, 0.4)} for n in targets]
    prefix = "class" if classifies else "target"
    options = _columns("nodes", nodes) | _columns(prefix, votes)
    if draw.chance() and voted != [1]:
        options["base_values"] = floats(draw, len(voted), 0, 0.2)
    if draw.chance():
        del options["nodes_missing_value_tracks_true"]
    if draw.opset >= 3 and x.dtype == np.float64 and draw.chance():
        for name in options.keys() & {"nodes_values", "base_values", f"{prefix}_weights"}:
            options[f"{name}_as_tensor"] = np.array(options.pop(name))
    if classifies:
        options |= {"outputs": 2, **labels(draw, count, "int64s")}
    else:
        aggregate = draw.choice([None, "SUM", "AVERAGE", "MIN", "MAX"])
        options |= {"n_targets": count, "aggregate_function": aggregate}
    return draw.node(x, post_transform=transform(draw), **dict(sorted(options.items())))


@generates(*ml("TreeEnsemble"))
def tree_ensemble(draw):
    x, count = _features(draw, "T"), draw.integer(1, 3)
    tests, trees = draw.choice([range(7), [draw.integer(0, 6)]]), range(draw.integer(1, 4))
    splits, roots, members, leaves = [], [], [], 0
    for nodes in [_tree(draw, x.shape[-1], tests, least=1) for _ in trees]:
        roots.append(len(splits))
        is_leaf = np.array([node is None for node in nodes])
        places = np.where(is_leaf, leaves + is_leaf.cumsum(), len(splits) + (~is_leaf).cumsum()) - 1
        leaves += int(is_leaf.sum())
        for split in filter(None, nodes):
            for side in "true", "false":
                child = split[f"{side}nodeids"]
                split |= {f"{side}nodeids": int(places[child]), f"{side}leafs": int(is_leaf[child])}
            if split["modes"] == 6:
                members += [*distinct(draw, draw.integer(1, 5), "int64s"), np.nan]
            splits.append(split)
    options = _columns("nodes", splits)
    options["nodes_splits"] = np.array(options.pop("nodes_values"), x.dtype)
    options["nodes_modes"] = np.uint8(options["nodes_modes"])
    return draw.node(
        x,
        tree_roots=roots,
        leaf_targetids=[draw.integer(0, count - 1) for _ in range(leaves)],
        leaf_weights=np.array(floats(draw, leaves, -0.2, 0.4), x.dtype),
        membership_values=np.array(members, x.dtype) if members else None,
        n_targets=count,
        aggregate_function=draw.maybe(draw.integer(0, 3)),
        post_transform=draw.maybe(draw.integer(0, 4)),
        **options,
    )


def _numbers(node, name):
    return node.attributes.get(f"{name}_as_tensor", node[name])


def _side(node, at, row):
    """Which child of a split a row goes to."""
    value, mode = row[node["nodes_featureids"][at]], node["nodes_modes"][at]
    if np.isnan(value):
        flags = node["nodes_missing_value_tracks_true"]
        passes = flags and flags[at]
    elif mode == 6:
        members = node["membership_values"]
        sets = np.split(members, np.flatnonzero(np.isnan(members)))
        passes = value in sets[(node["nodes_modes"][:at] == 6).sum()]
    elif node["tree_roots"]:
        passes = COMPARISONS[mode](value, node["nodes_splits"][at])
    else:
        passes = COMPARISONS[TESTS.index(mode)](value, _numbers(node, "nodes_values")[at])
    return "true" if passes else "false"


def _votes(node, row):
    """For each tree, the target and the weight of each vote of the row's leaf."""
    for at in node["tree_roots"] or ():
        while not node[f"nodes_{(side := _side(node, at, row))}leafs"][at]:
            at = node[f"nodes_{side}nodeids"][at]
        leaf = node[f"nodes_{side}nodeids"][at]
        yield [(node["leaf_targetids"][leaf], node["leaf_weights"][leaf])]
    kind = "class" if node["class_ids"] else "target"
    for tree in {*(node["nodes_treeids"] or ())}:
        at = root = node["nodes_treeids"].index(tree)
        while node["nodes_modes"][at] != "LEAF":
            at = root + node[f"nodes_{_side(node, at, row)}nodeids"][at]
        votes = (_numbers(node, f"{kind}_{x}") for x in ("treeids", "nodeids", "ids", "weights"))
        yield [vote[2:] for vote in zip(*votes, strict=True) if vote[:2] == (tree, at - root)]


def _as_the_spec_says(node):
    if scores_one_class(node):
        return None
    names = node["classlabels_strings"] or node["classlabels_int64s"]
    x, kind = np.atleast_2d(node["X"]), node["aggregate_function"]
    kind = ["AVERAGE", "SUM", "MIN", "MAX"][kind] if isinstance(kind, int) else kind
    scores = np.zeros((len(x), node["n_targets"] or len(names)))
    for row, target in np.ndindex(scores.shape):
        trees = [*_votes(node, x[row])]
        weights = [weight for votes in trees for at, weight in votes if at == target]
        total = {"MIN": min, "MAX": max}.get(kind, sum)(weights or [0])
        scores[row, target] = total / (len(trees) if kind == "AVERAGE" else 1)
    scores += 0 if (base := _numbers(node, "base_values")) is None else base
    results = TRANSFORMS[transform_of(node)](scores)
    node.slack = 1e3 if transform_of(node) == "PROBIT" else 1
    if names:
        names = np.array(names, object if node["classlabels_strings"] else np.int64)
        return [names[scores.argmax(1)], results.astype(np.float32)]
    return [results.astype(x.dtype if node["tree_roots"] else np.float32)]


@departs(*TREES, right=_as_the_spec_says)
def missing_is_unequal(node):
    """NaN passes a test of inequality, wherever the node sends missing values."""
    return np.isnan(node["X"]).any() and {5, "BRANCH_NEQ"} & {*node["nodes_modes"]}


@departs(*ml("TreeEnsemble"), right=_as_the_spec_says)
def sets_and_twins(node):
    """It mistakes sets, and a split whose leaf and node have the same number for a leaf."""
    twins = np.equal(node["nodes_truenodeids"], node["nodes_falsenodeids"])
    return 6 in node["nodes_modes"] or twins.any()


@departs(*ml("TreeEnsembleRegressor", "TreeEnsembleClassifier"), right=_as_the_spec_says)
def targets_without_votes(node):
    """It gives them no base value, and never names them as the top class."""
    names = node["classlabels_strings"] or node["classlabels_int64s"]
    count, ids = node["n_targets"] or len(names), node["target_ids"] or node["class_ids"]
    return len(ids) < count * node["nodes_modes"].count("LEAF") and not scores_one_class(node)


@departs(*ml("TreeEnsembleClassifier"), right=_as_the_spec_says)
def two_scored_classes(node):
    """It names the second whenever its score is positive, and calls them 0 and 1."""
    names = node["classlabels_strings"] or node["classlabels_int64s"]
    return len(names) == 2 and not scores_one_class(node)
