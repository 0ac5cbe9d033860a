"""Attention with hostile keys and values, against each query's sum over only what it sees."""

import numpy as np

import kernport as kp
from tests.helpers import assert_close

HOSTILE = np.nan, np.inf, -np.inf, 1e31, -3e38


def visibility(shape, causal=False, mask=True, lengths=None, window=np.inf, **_):
    entries, _, tokens, keys = shape
    length = np.reshape(np.full(entries, keys) if lengths is None else lengths, (-1, 1, 1, 1))
    ahead = np.arange(keys) - (length - tokens + np.arange(tokens)[:, None])
    within = (np.arange(keys) < length) & (-window < ahead) & (ahead < (1 if causal else window))
    attends = mask if np.asarray(mask).dtype == bool else mask != -np.inf
    return np.broadcast_to(within & attends, shape)


@np.errstate(all="ignore")
def attend(q, k, v, visible, mask=False, soft_cap=None, **_):
    q, k, v = (np.repeat(x.astype(float), q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    added = np.broadcast_to(0 if np.asarray(mask).dtype == bool else mask, visible.shape)
    result = np.zeros((*q.shape[:3], v.shape[3]))
    for at in np.ndindex(q.shape[:3]):
        if (seen := visible[at]).any():
            scores = k[at[:2]][seen] @ q[at] / q.shape[3] ** 0.5
            scores = (soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores) + added[at][
                seen
            ]
            powers = np.exp(scores - scores.max())
            result[at] = (powers[:, None] * v[at[:2]][seen]).sum(0) / powers.sum()
    return result


def check_hidden_keys(seed, most_tokens=70, most_keys=600, dtypes=("float32",)):
    rng = np.random.default_rng(seed)
    tokens = rng.choice([1, 2, rng.integers(1, most_tokens)])
    keys = rng.choice([tokens, rng.integers(1, most_keys)])
    heads, (width, value_width) = rng.choice([2, 4]), rng.integers(1, 40, 2)
    shape, dtype = (2, heads, tokens, keys), rng.choice(dtypes)
    q = rng.standard_normal((2, heads, tokens, width), np.float32)
    k, v = (rng.standard_normal((2, 2, keys, n)).astype(dtype) for n in (width, value_width))
    attends = (rng.random(shape[rng.integers(4) :]) < 0.8) & (rng.random(keys) < 0.7)
    added = np.where(attends, rng.standard_normal(attends.shape, np.float32), -np.inf)
    options = {
        "causal": True,
        "mask": attends if rng.integers(2) else added,
        "lengths": rng.integers(0, keys + 1, 2),
        "window": int(rng.integers(1, keys + 1)),
        "soft_cap": 3.0,
    }
    options = {name: value for name, value in options.items() if rng.integers(2)}
    visible = visibility(shape, **options)
    clean = kp.attention(q, k, v, **options)

    unseen = ~visible.reshape(2, 2, -1, keys).any(2)
    for x in k, v:
        with np.errstate(over="ignore"):
            x[unseen] = rng.choice(HOSTILE, x[unseen].shape)
    np.testing.assert_array_equal(kp.attention(q, k, v, **options), clean)

    # Only some queries see these.
    for x, value in (k, np.nan), (v, np.nan), (v, np.inf), (v, -np.inf), (q, np.nan):
        if rng.integers(2):
            x[*rng.integers(x.shape)] = value
    found, wanted = kp.attention(q, k, v, **options), attend(q, k, v, visible, **options)
    assert_close(found, wanted, 1e-10 if dtype == "float32" else 1e-6)
