"""The domain `ai.onnx.ml`, but for its trees."""

from dataclasses import replace
from statistics import NormalDist

import numpy as np

from tests.plugins.onnx.generated import by_onnxruntime, departs, generates
from tests.plugins.onnx.generated.comparison import judged
from tests.plugins.onnx.generated.drawing import WORDS


def _shares(x, counted=True):
    powers = np.exp(x.astype(float) - x.max(1, keepdims=True)) * counted
    return np.where(counted, powers / powers.sum(1, keepdims=True), 0)


def _probit(x):
    """By bisection of the normal distribution."""
    y = np.zeros(x.shape)
    for step in 0.5 ** np.arange(-3, 40):
        y += step * np.sign(x - np.vectorize(NormalDist().cdf, [float])(y))
    return np.select([x == 0, x == 1, (x > 0) & (x < 1)], [-np.inf, np.inf, y], np.nan)


TRANSFORMS = {
    "NONE": lambda x: x,
    "SOFTMAX": _shares,
    "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
    "SOFTMAX_ZERO": lambda x: _shares(x, x != 0),
    "PROBIT": _probit,
}


def ml(*names):
    return [f"ai.onnx.ml.{name}" for name in names]


def floats(draw, count, low=-1, high=1):
    return [draw.uniform(low, high) for _ in range(count)]


def distinct(draw, count, kind):
    """Numbers or words, in no order."""
    pool = WORDS if kind == "strings" else range(-4, 9)
    return [pool[at] for at in draw.permutation(len(pool))[:count]]


def labels(draw, count, numbers):
    kind = draw.choice([numbers, "strings"])
    return {f"classlabels_{kind}": distinct(draw, count, kind)}


def rows(draw, constraint="T", **options):
    """Mostly a matrix. The attributes depend on its width."""
    shape = draw.size(most=9), draw.size(1, 5, fixed=True)
    return draw.array(shape[draw.chance(0.1) :], draw.dtype(constraint), **options)


def transform(draw):
    return draw.choice([None, None, *TRANSFORMS])


@generates(*ml("Scaler"))
def scaler(draw):
    x = rows(draw)
    count = draw.choice([1, x.shape[-1]])
    return draw.node(x, offset=floats(draw, count), scale=floats(draw, count))


@generates(*ml("Binarizer"))
def binarizer(draw):
    return draw.node(draw.array(draw.shape(), draw.dtype()), threshold=draw.choice([None, 0.5, -1]))


@generates(*ml("Normalizer"))
def normalizer(draw):
    return draw.node(rows(draw, edges=[0]), norm=draw.choice([None, "MAX", "L1", "L2"]))


@generates(*ml("Imputer"))
def imputer(draw):
    x = rows(draw)
    new = distinct(draw, draw.choice([1, x.shape[-1]]), "int64s")
    if x.dtype.kind == "i":
        return draw.node(x, imputed_value_int64s=new, replaced_value_int64=draw.choice([0, 2]))
    x, old = draw.array(x.shape, edges=[np.nan, 0, 2]), draw.choice([0, 2, np.nan])
    return draw.node(x, imputed_value_floats=[n / 2 for n in new], replaced_value_float=old)


@generates(*ml("FeatureVectorizer"))
def feature_vectorizer(draw):
    dtype, count = draw.dtype("T1"), draw.size()
    widths = [draw.integer(1, 4) for _ in range(draw.integer(1, 3))]
    inputs = [draw.array((count, draw.choice([n, n, 2])), dtype) for n in widths]
    return draw.node(*inputs, inputdimensions=widths)


@departs(*ml("FeatureVectorizer"))
def no_rows(node):
    """It aborts."""
    return not node.inputs[0].size


@generates(*ml("ArrayFeatureExtractor"))
def feature_extractor(draw):
    x = draw.array((*draw.shape(most_rank=2), draw.size(1)), draw.dtype())
    return draw.node(x, draw.integers(draw.shape(most_rank=2), 0, x.shape[-1] - 1))


def defaults(draw):
    return {"default_int64": draw.maybe(77), "default_string": draw.maybe("other")}


@generates(*ml("CategoryMapper"))
def category_mapper(draw):
    x, count = draw.array(draw.shape(), draw.dtype("T1")), draw.integer(1, 9)
    lists = {f"cats_{kind}": distinct(draw, count, kind) for kind in ("strings", "int64s")}
    return draw.node(x, **lists, **defaults(draw))


@generates(*ml("LabelEncoder"))
def label_encoder(draw):
    count = draw.integer(1, 9)
    if draw.opset == 1:
        x = draw.array(draw.shape(), draw.dtype("T1"))
        return draw.node(x, classes_strings=distinct(draw, count, "strings"), **defaults(draw))
    kinds = {"strings": object, "int64s": np.int64, "floats": np.float32}
    kinds |= {"tensor": draw.choice([np.float64, np.int64, np.int16])} if draw.opset >= 4 else {}
    old, new = draw.choice([*kinds]), draw.choice([*kinds])
    keys, values = (np.array(distinct(draw, count, kind), kinds[kind]) for kind in (old, new))
    keys[-1] = keys[0] if draw.chance(0.2) else keys[-1]
    if has_nan := keys.dtype.kind == "f" and draw.opset >= 4:
        keys[0] = draw.choice([np.nan, keys[0]])
    x = draw.array(draw.shape(), keys.dtype, edges=[np.nan, 1, 2] * has_nan)
    default = {"strings": "other", "int64s": 77, "floats": 0.5, "tensor": values[:1]}[new]
    options = {f"keys_{old}": keys, f"values_{new}": values}
    return draw.node(x, **options, **{f"default_{new.rstrip('s')}": draw.maybe(default)})


def _with_lists_reversed(node):
    lists = {k: v[::-1] for k, v in node.attributes.items() if k.startswith(("keys", "values"))}
    return by_onnxruntime(replace(node, attributes=node.attributes | lists))


@departs(*ml("LabelEncoder"), right=_with_lists_reversed)
def repeated_key(node):
    """The first counts, and not the last."""
    keys = next((v for k, v in node.attributes.items() if k.startswith("keys")), ())
    return len(set(keys)) < len(keys)


@generates(*ml("OneHotEncoder"))
def one_hot_encoder(draw):
    x = draw.array(draw.shape(), draw.dtype())
    kind = "strings" if x.dtype.hasobject else "int64s"
    categories = distinct(draw, draw.choice([1, 4, 13]), kind)
    return draw.node(x, zeros=draw.flag(), **{f"cats_{kind}": categories})


@generates(*ml("ZipMap"))
def zip_map(draw):
    x = rows(draw).astype(np.float32)
    x = x if len(x) else np.ones((1, x.shape[1]), np.float32)  # No rows need a declared type.
    return draw.node(x, **labels(draw, x.shape[-1], "int64s"))


def _map(draw, keys, dtype):
    values = draw.array([len(keys)], np.float32).astype(dtype)
    return dict([*zip(keys, values.tolist(), strict=True)][: draw.size(1, len(keys))])


@generates(*ml("DictVectorizer"))
def dict_vectorizer(draw):
    kind, dtype = draw.choice(
        [("string", float), ("string", int), ("int64", float), ("int64", str)]
    )
    vocabulary = distinct(draw, draw.integer(1, 13), f"{kind}s")
    x = _map(draw, distinct(draw, 6, f"{kind}s"), dtype)
    return draw.node(x, **{f"{kind}_vocabulary": vocabulary})


@generates(*ml("CastMap"))
def cast_map(draw):
    return draw.node(
        _map(draw, draw.permutation(8), np.float32),
        cast_to=draw.choice(["TO_FLOAT", "TO_INT64", "TO_STRING"]),
        map_form=draw.choice(["DENSE", "SPARSE"]),
        max_map=draw.integer(8, 10),
    )


@generates(*ml("LinearRegressor", "LinearClassifier"))
def linear(draw):
    classifies, count = draw.has("multi_class"), draw.integer(1, 4)
    x = rows(draw, "T1" if classifies else "T")
    options = {"targets": count}
    if classifies:
        options = {"outputs": 2, "multi_class": draw.flag(), **labels(draw, max(count, 2), "ints")}
    return draw.node(
        x,
        coefficients=floats(draw, count * x.shape[-1]),
        intercepts=draw.maybe(floats(draw, count), 0.9),
        post_transform=transform(draw),
        **options,
    )


def _kernel(draw, vectors, width):
    return {
        "kernel_type": draw.choice([None, "LINEAR", "POLY", "RBF", "SIGMOID"]),
        "kernel_params": [draw.uniform(0.05, 0.3), draw.uniform(-1, 1), float(draw.integer(1, 3))],
        "support_vectors": floats(draw, vectors * width) or None,
        "post_transform": transform(draw),
    }


@generates(*ml("SVMRegressor"))
def svm_regressor(draw):
    x, count = rows(draw), draw.integer(0, 6)
    return draw.node(
        x,
        coefficients=floats(draw, count or x.shape[-1]),
        n_supports=count,
        one_class=draw.maybe(1, 0.2),
        rho=floats(draw, 1),
        **_kernel(draw, count, x.shape[-1]),
    )


@generates(*ml("SVMClassifier"))
def svm_classifier(draw):
    x, classes = rows(draw, "T1"), draw.integer(2, 5)
    counts, pairs = [draw.integer(1, 3) for _ in range(classes)], classes * (classes - 1) // 2
    options = {"vectors_per_class": counts, "rho": floats(draw, pairs)}
    if draw.chance():
        options |= {"prob_a": floats(draw, pairs, -2, -0.2), "prob_b": floats(draw, pairs)}
    if draw.chance(0.15):
        counts, options = [], {"rho": floats(draw, 1)}
    return draw.node(
        x,
        coefficients=floats(draw, (classes - 1) * sum(counts) or classes * x.shape[-1]),
        outputs=2,
        **options,
        **labels(draw, classes, "ints"),
        **_kernel(draw, sum(counts), x.shape[-1]),
    )


TREES = ml("TreeEnsemble", "TreeEnsembleRegressor", "TreeEnsembleClassifier")
PREDICTORS = *TREES, *ml("LinearRegressor", "LinearClassifier", "SVMRegressor", "SVMClassifier")


def transform_of(node):
    name = node["post_transform"] or "NONE"
    return name if isinstance(name, str) else [*TRANSFORMS][name]


def scores_one_class(node):
    """Whether a classifier has one score for its two classes."""
    kinds = "ints", "int64s", "strings"
    if len(next(filter(None, (node[f"classlabels_{x}"] for x in kinds)), ())) != 2:
        return False
    if node["class_ids"]:
        return len({*node["class_ids"]}) == 1
    if node["vectors_per_class"]:
        return not node["prob_a"]
    return len(node["coefficients"]) == node["X"].shape[-1]


@departs(*ml("SVMClassifier"))
def two_classes_without_vectors(node):
    """It picks the second class whenever the higher score is positive."""
    return not node["vectors_per_class"] and len(node["coefficients"]) == 2 * node["X"].shape[-1]


@departs(*ml("TreeEnsembleClassifier"))
def margins_of_one_sign(node):
    """It takes margins for probabilities if no weight is negative, or probits for margins."""
    weights = node["class_weights"] or node["class_weights_as_tensor"]
    return scores_one_class(node) and transform_of(node) != "NONE" and min(weights) >= 0


def _transformed_here(node):
    plain = {k: v for k, v in node.attributes.items() if k != "post_transform"}
    if not (results := judged(replace(node, attributes=plain))):
        return None
    *chosen, scores = results
    if node.operator.endswith("LinearClassifier") and scores_one_class(node):
        scores = scores if transform_of(node) == "PROBIT" else scores[:, 1:] * np.float32([-1, 1])
    # PROBIT is steep near 0 and 1.
    node.slack = 1000 if transform_of(node) == "PROBIT" else 1
    return [*chosen, TRANSFORMS[transform_of(node)](scores).astype(scores.dtype)]


@departs(*PREDICTORS, right=_transformed_here)
def transforms(node):
    """It approximates PROBIT, ignores the rest on one score, and misnumbers TreeEnsemble's."""
    is_single = node.operator.endswith("SVMRegressor") or 1 in (node["targets"], node["n_targets"])
    is_wrong = is_single or scores_one_class(node) or node["tree_roots"]
    return transform_of(node) == "PROBIT" or (transform_of(node) != "NONE" and is_wrong)
