"""Linear models, and support vector machines."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

import kernport as kp
from kernport import Array
from kernport.errors import unknown
from kernport_onnx.lowering.host import in_numpy
from kernport_onnx.lowering.ml.scores import class_labels, in_blocks, transformed, with_opposite
from kernport_onnx.lowering.registry import lowers
from kernport_onnx.nodes import Node

Floats: TypeAlias = Sequence[float]
Scorer: TypeAlias = Callable[[Array], Array]


def _affine(weights: Array, intercepts: Floats, features: Scorer = np.asarray) -> Scorer:
    """Each score has a row of weights."""
    biases = np.array(intercepts or 0.0)
    return lambda x: in_blocks(lambda x: features(x) @ weights.T + biases, x, max(weights.shape))


@lowers("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    x: Array,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    post_transform: str = "NONE",
    targets: int = 1,
    node: Node,
) -> Any:
    score = _affine(np.reshape(coefficients, (targets, -1)), intercepts)
    return in_numpy(node, lambda x: transformed(score(x), post_transform), x)


@lowers("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    x: Array,
    *,
    coefficients: Floats,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    intercepts: Floats = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
    node: Node,
) -> Any:
    labels = class_labels(classlabels_ints, classlabels_strings)
    score = _affine(np.reshape(coefficients, (-1, int(x.shape[-1]))), intercepts)

    def classify(x: Array) -> tuple[Array, Array]:
        scores = score(x)
        if scores.shape[1] > 1:
            return labels[scores.argmax(1)], transformed(scores, post_transform)
        is_second = (scores[:, 0] > 0).astype(np.int64)
        if len(labels) == 2:
            scores = with_opposite(scores, post_transform in ("NONE", "PROBIT"))
        names = labels if len(labels) == 2 else np.array(["0", "1"]).astype(labels.dtype)
        return names[is_second], transformed(scores, post_transform)

    return in_numpy(node, classify, x)


def _kernel(kind: str, parameters: Floats, vectors: Array) -> Scorer:
    """From rows of features to their likeness to each support vector."""
    gamma, shift, degree = parameters or (0, 0, 0)
    centre = vectors.mean(0)  # Measured from here, squared distances lose few digits.
    spokes = vectors - centre
    squares = np.square(spokes).sum(1)

    def radial(x: Array) -> Array:
        x = x - centre
        return np.exp(-gamma * (np.square(x).sum(1, keepdims=True) - 2 * x @ spokes.T + squares))

    kernels: dict[str, Scorer] = {
        "LINEAR": lambda x: x @ vectors.T,
        "POLY": lambda x: (gamma * (x @ vectors.T) + shift) ** degree,
        "RBF": radial,
        "SIGMOID": lambda x: np.tanh(gamma * (x @ vectors.T) + shift),
    }
    if kind not in kernels:
        raise kp.InvalidArgument(unknown("kernel_type", kind, kernels))
    return kernels[kind]


@lowers("ai.onnx.ml.SVMRegressor")
def svm_regressor(
    x: Array,
    *,
    coefficients: Floats,
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    rho: Floats = (),
    support_vectors: Floats = (),
    node: Node,
) -> Any:
    kernel: Scorer = np.asarray
    if n_supports:
        kernel = _kernel(kernel_type, kernel_params, np.reshape(support_vectors, (n_supports, -1)))
    score = _affine(np.array([coefficients]), rho[:1], kernel)

    def predict(x: Array) -> Array:
        return transformed(
            np.where(score(x) > 0, 1.0, -1) if one_class else score(x), post_transform
        )

    return in_numpy(node, predict, x)


@lowers("ai.onnx.ml.SVMClassifier")
def svm_classifier(
    x: Array,
    *,
    coefficients: Floats,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    rho: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Sequence[int] = (),
    node: Node,
) -> Any:
    """As libsvm: each pair of classes has a score, which votes for the first if it is positive."""
    labels = class_labels(classlabels_ints, classlabels_strings)
    if not (count := sum(vectors_per_class)):
        score = _affine(np.reshape(coefficients, (len(labels), -1)), rho[:1])
        return in_numpy(
            node, lambda x: (labels[score(x).argmax(1)], transformed(score(x), post_transform)), x
        )
    first, second = np.triu_indices(len(labels), 1)
    owners = np.repeat(np.arange(len(labels)), vectors_per_class)
    duals = np.reshape(coefficients, (-1, count))
    weights = duals[second - 1] * (owners == first[:, None])
    weights += duals[first] * (owners == second[:, None])
    kernel = _kernel(kernel_type, kernel_params, np.reshape(support_vectors, (count, -1)))
    score, classes = _affine(weights, rho, kernel), np.eye(len(labels))

    def classify(x: Array) -> tuple[Array, Array]:
        scores = score(x)
        votes = (scores > 0) @ classes[first] + ~(scores > 0) @ classes[second]
        if prob_a:  # Platt scaling.
            chances = (1 / (1 + np.exp(scores * prob_a + prob_b))).clip(1e-7, 1 - 1e-7)
            wins = np.zeros((len(scores), *classes.shape))
            wins[:, first, second], wins[:, second, first] = chances, 1 - chances
            scores = _coupled(wins)
        elif len(labels) == 2:
            scores = with_opposite(scores, False)
        return labels[votes.argmax(1)], transformed(scores, post_transform)

    return in_numpy(node, classify, x)


def _coupled(wins: Array) -> Array:
    """Each class's probability, from its chance against each other one.

    This is the second method of Wu, Lin and Weng (2004), which minimizes p'Qp one coordinate at a
    time. It stops where libsvm does, since that shows in the third digit.
    """
    count = wins.shape[1]
    q = np.eye(count) * np.square(wins).sum(1)[:, None] - wins * wins.mT
    p = np.full(wins.shape[:2], 1 / count)

    def residuals() -> Array:
        gradient = np.einsum("nij,nj->ni", q, p)
        return (p * gradient).sum(1, keepdims=True) - gradient

    for _ in range(max(100, count)):
        if not (is_moving := ~(abs(residuals()).max(1) < 0.005 / count)).any():
            break
        for at in range(count):
            p[:, at] += np.where(is_moving, residuals()[:, at] / q[:, at, at], 0)
            p /= p.sum(1, keepdims=True)
    return p
