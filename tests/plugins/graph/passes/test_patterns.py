"""Norms and attention, written out as exporters write them."""

import numpy as np
import pytest

import kernport as kp
from kernport_graph import as_tensor, jit
from tests.helpers import backend_names, nmse, normal
from tests.plugins.graph.passes.checks import constant, frozen, operations, optimized

X, GAIN, BIAS = normal(2, 8, 8), constant(8), constant(8, seed=2)
Q, K, V = normal(2, 3, 40, 8), normal(2, 3, 9, 8), normal(2, 3, 9, 8, seed=1)
LOWEST = np.finfo(np.float32).min

ALLOWED = normal(2, 1, 40, 9) > -0.5
ALLOWED[..., 0], ALLOWED[1, :, 3] = True, False


def mean(x, axis=-1):
    return kp.mean(x, axis, keepdims=True)


def layer_norm(x, axis=-1, variance_axis=-1):
    centered = x - mean(x, axis)
    return centered / kp.sqrt(mean(centered ** np.float32(2), variance_axis) + 1e-5)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("layer_norm", lambda x: layer_norm(x) * GAIN + BIAS),
        ("layer_norm", lambda x: GAIN[:, None] * layer_norm(x, 1, 1)),
        ("rms_norm", lambda x: GAIN * (x * kp.rsqrt(mean(x * x) + 1e-6))),
        ("rms_norm", lambda x: kp.reciprocal(kp.sqrt(1e-6 + mean(kp.pow(x, 2)))) * x),
        ("rms_norm", lambda x: x * kp.pow(mean(x * x), -0.5)),
    ],
)
def test_norms_are_recognised(name, function):
    assert operations(function, X) == [name]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: layer_norm(x, 1, 2),
        lambda x: layer_norm(x) * GAIN[:, None],
        lambda x: (layer_norm(x) + BIAS) * GAIN,
        lambda x: x / kp.sqrt(kp.mean(x * x, -1)[:, None] + 1),
        lambda x: x / (kp.sqrt(mean(x * x)) + 1),
    ],
)
def test_what_only_resembles_one_is_more_than_one_call(function):
    assert len(operations(function, X)) > 1


def scores(q, k):
    return kp.gemm(q, k.swapaxes(-1, -2))


def additive(allowed):
    return (1 - allowed.astype(np.float32)) * LOWEST


MASKINGS = {
    "plain": lambda q, k, _: scores(q, k) / 8**0.5,
    "scaled before": lambda q, k, _: scores(q * 0.6, k * 0.6),
    "added": lambda q, k, allowed: scores(q, k) * 0.3 + additive(allowed),
    "filled": lambda q, k, allowed: kp.where(allowed, scores(q, k), LOWEST),
    "boolean": lambda q, k, allowed: kp.where(allowed[:1], scores(q, k), -np.inf),
}


@pytest.mark.parametrize("name", backend_names())
@pytest.mark.parametrize("queries", [4, 40])
@pytest.mark.parametrize("form", MASKINGS)
def test_attention_is_recognised(name, queries, form):
    """One row is masked throughout, and a finite mask makes that the mean of the values."""

    def function(q, k, v, allowed):
        return kp.gemm(kp.softmax(MASKINGS[form](q, k, allowed)), v)

    with kp.using(name):
        found = operations(function, Q[:, :, :queries], K, V, ALLOWED[:, :, :queries])
    assert [each for each in found if each not in ("elementwise", "reduce")] == ["attention"]


HIDINGS = {
    "filled": lambda scores, allowed: kp.where(allowed, scores, -np.inf),
    "added": lambda scores, allowed: scores + kp.where(allowed, np.float32(0), -np.inf),
}


@pytest.mark.parametrize("name", backend_names())
@pytest.mark.parametrize("queries", [4, 40])
@pytest.mark.parametrize("form", HIDINGS)
def test_a_row_that_sees_nothing_stays_nan(name, queries, form):
    def function(q, k, v, allowed):
        return kp.gemm(kp.softmax(HIDINGS[form](scores(q, k), allowed)), v)

    with kp.using(name):
        assert "attention" in operations(function, Q[:, :, :queries], K, V, ALLOWED[:, :, :queries])


@pytest.mark.parametrize("form", [*HIDINGS.values(), lambda s, seen: kp.where(~seen, LOWEST, s)])
@pytest.mark.parametrize(("queries", "ahead"), [(9, 0), (4, 5), (4, 0), (9, 1), (12, -3), (12, 0)])
def test_a_constant_causal_mask_needs_no_mask(form, queries, ahead):
    seen = frozen(np.tri(queries, 9, ahead, bool))

    def function(q, k, v):
        return kp.gemm(kp.softmax(form(scores(q, k), as_tensor(seen))), v)

    calls = optimized(function, Q[:, :, :queries], K, V)
    (causal,) = (call.arguments[3] for call in calls if call.operation == "attention")
    assert causal == (queries + ahead == 9 and ahead >= 0)


@pytest.mark.parametrize("from_the_top", [False, True])
def test_a_causal_corner_of_a_constant_needs_none_at_any_size(from_the_top):
    table = frozen(np.tri(16, dtype=bool)[None, None])

    def function(q, k, v):
        queries, keys = q.shape[2], k.shape[2]
        first = 0 if from_the_top else keys - queries
        seen = as_tensor(table)[..., first : first + queries, :keys]
        return kp.gemm(kp.softmax(kp.where(seen, scores(q, k), LOWEST)), v)

    fast = jit(function, varying={"q": {2: "queries"}, "k": {2: "keys"}, "v": {2: "keys"}})
    for queries, keys in (3, 7), (5, 5), (1, 9), (2, 8):
        arrays = Q[:, :, :queries], K[:, :, :keys], V[:, :, :keys]
        assert nmse(fast(*arrays), function(*arrays)) < 1e-10
    (call,) = (each for each in fast.graph(*arrays).calls if each.operation == "attention")
    assert call.arguments[3] != from_the_top


def test_several_masks_become_one():
    """The second call is for rows that see nothing."""

    def function(q, k, v, allowed, bias):
        masked = kp.where(allowed, scores(q, k) + bias, LOWEST) + bias[0]
        return kp.gemm(kp.softmax(masked), v)

    assert operations(function, Q, K, V, ALLOWED, normal(3, 40, 9)).count("attention") == 2


def test_a_guard_against_rows_of_nothing_is_part_of_it():
    def function(q, k, v, allowed):
        weights = kp.softmax(kp.where(allowed, scores(q, k), -np.inf))
        return kp.gemm(kp.where(weights != weights, 0, weights), v)

    assert operations(function, Q, K, V, ALLOWED) == ["attention", "reduce", "elementwise"]
    q, v = Q.copy(), V.copy()
    q[0, 0, 0], q[0, 1, 1], v[1, 1, 0, 0] = np.nan, np.inf, np.nan
    optimized(function, q, K, v, np.ones_like(ALLOWED))


FILLINGS = {
    "alone": lambda s, seen, fill: kp.where(seen, s, fill),
    "inverted": lambda s, seen, fill: kp.where(~seen, fill, s),
    "after a bias": lambda s, seen, fill: kp.where(seen, s + BY_KEY, fill),
    "before a mask": lambda s, seen, fill: (
        kp.where(seen, s, fill) + (BY_KEY > 1) * np.float32(LOWEST)
    ),
    "twice": lambda s, seen, fill: kp.where(BY_KEY < 1, kp.where(seen, s, fill), -1e31),
}
BY_KEY = constant(9)


@pytest.mark.parametrize("name", backend_names())
@pytest.mark.parametrize("fill", [-1e30, LOWEST, -np.inf])
@pytest.mark.parametrize("form", FILLINGS)
def test_a_key_that_is_hidden_has_no_effect(name, fill, form):
    def function(q, k, v, seen):
        return kp.gemm(kp.softmax(FILLINGS[form](scores(q, k), seen, fill)), v)

    k, seen = K.copy(), ALLOWED.copy()
    k[:, :, 2:5], seen[..., 2:5] = np.array([np.nan, 1e31, np.inf])[:, None], False
    with kp.using(name):
        for queries in 1, 40:
            assert "attention" in operations(
                function, Q[:, :, :queries], k, V, seen[:, :, :queries]
            )


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, m: kp.gemm(kp.softmax(kp.where(m, scores(q, k), -1e4)), v),
        lambda q, k, v, m: kp.gemm(kp.softmax((scores(q, k) + m.astype(np.float32)) * 2), v),
        lambda q, k, v, m: kp.gemm(kp.softmax(scores(q, k), 2), v),
        lambda q, k, v, m: (weights := kp.softmax(scores(q, k)), kp.gemm(weights, v)),
    ],
)
def test_what_attention_would_change_is_left(function):
    assert "attention" not in operations(function, Q, K, V, ALLOWED)


def test_matrices_and_shared_keys_attend_too():
    function = lambda q, k, v: kp.gemm(kp.softmax(scores(q, k)), v)  # noqa: E731
    assert len(optimized(function, Q[0, 0], K[0, 0], V[0, 0])) == 1
    assert len(optimized(function, Q[0], K[0, :1], V[0, 0])) == 1


def test_a_transformer_layer_is_a_few_calls_for_all_sizes():
    matrices = [constant(8, 8, seed=seed) for seed in range(6)]

    def layer(x):
        batch, length, _ = x.shape
        q, k, v = (
            (kp.gemm(x, w) + BIAS).reshape(batch, length, 2, 4).swapaxes(1, 2) for w in matrices[:3]
        )
        heads = kp.transpose(kp.gemm(kp.softmax(scores(q, k) / 2), v), (0, 2, 1, 3))
        x = layer_norm(kp.gemm(heads.reshape(x.shape), matrices[3]) + BIAS + x) * GAIN + BIAS
        return x + kp.gemm(kp.gelu(kp.gemm(x, matrices[4]) + BIAS), matrices[5])

    fast = jit(layer, varying={"x": {0: "batch", 1: "length"}})
    graph = fast.graph(normal(2, 8, 8))
    wanted = ["linear", "attention", "linear", "layer_norm", "linear", "linear"]
    assert [call.operation for call in graph.calls] == wanted
    for shape in (2, 8, 8), (3, 3, 8), (4, 2, 8), (8, 24, 8):
        assert nmse(fast(x := normal(*shape)), layer(x)) < 1e-10
        assert fast.graph(x) is graph
