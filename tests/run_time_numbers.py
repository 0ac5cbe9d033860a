"""Calls that differ only in a number, each beside what NumPy makes of it."""

import numpy as np

import kernport as kp
from kernport.conformance import reference
from tests.helpers import nmse, normal

X = kp.Expression.input(0)
#: Among them are numbers that a formula also has elsewhere, and ones that a compiler would fold.
NUMBERS = 0.3, 0.5, 1.5, 2.0, 3.0, np.float64(0.7), 1e-3


def check_calls_with(s):
    x, w, q = normal(5, 32), normal(16, 32), normal(1, 2, 3, 16)
    formula = kp.Expression("tanh", X * s) + 2
    for found, wanted in [
        (kp.elementwise(formula, x), np.tanh(x * s) + 2),
        (kp.linear(x, w, activation=formula), np.tanh(x @ w.T * s) + 2),
        (kp.leaky_relu(x, s), reference.leaky_relu(x, s)),
        (kp.gemm(x, w.T, w[:, 0], s, s), reference.gemm(x, w.T, w[:, 0], s, s)),
        (kp.rms_norm(x, eps=s), reference.rms_norm(x, eps=s)),
        (
            kp.attention(q, q, q, scale=s, soft_cap=s),
            reference.attention(q, q, q, scale=s, soft_cap=s),
        ),
    ]:
        assert nmse(found, wanted) < 1e-10
