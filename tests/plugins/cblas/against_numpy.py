"""What the conformance suite leaves out: float64, aliasing and odd strides. Run once a library."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernport as kp
from kernport_cblas.backend import Cblas
from tests.helpers import nmse, normal

CBLAS = Cblas(os.environ["TESTED_CBLAS"])

VIEWS = [
    lambda x: x,
    np.asfortranarray,
    lambda x: np.flip(np.flip(x).copy()),
    lambda x: np.repeat(x, 2, 0)[::2],
    lambda x: np.repeat(x, 3, -1)[..., ::3],
    lambda x: np.broadcast_to(x[:1], x.shape),
    lambda x: np.broadcast_to(x[..., :1], x.shape),
]


def test_conforms(conformance):
    assert CBLAS.reason is None
    conformance(CBLAS)


def agree(function, *arguments, into=None, **options):
    with kp.using("fallback"):
        wanted = function(*arguments, **options)
    with kp.using(CBLAS):
        assert kp.which(function.__name__, *arguments, **options) == "cblas"
        found = function(*arguments, out=into, **options)
    assert found.dtype == wanted.dtype
    assert nmse(found, wanted) < (1e-10 if found.dtype == np.float32 else 1e-26)


@given(
    st.tuples(*[st.sampled_from([1, 2, 5, 33])] * 3),
    st.tuples(*[st.sampled_from(VIEWS)] * 2),
    st.sampled_from([np.float32, np.float64]),
)
def test_any_layout_and_any_permitted_aliasing(sizes, views, dtype):
    (m, k, n), (first, second) = sizes, views

    def new(*shape):
        return abs(normal(*shape, dtype=dtype)) + 1

    a, b, x, y = first(new(m, k)), second(new(k, n)), first(new(k)), second(new(k) * 2)
    agree(kp.gemm, a, b)
    agree(kp.gemm, first(new(3, 1, m, k)), second(new(2, k, n)), new(n), alpha=2, beta=3)
    agree(kp.gemm, a, b, c := new(m, n), alpha=2, beta=3, into=c)
    agree(kp.gemv, a, y)
    agree(kp.gemv, a, y * (np.arange(k) > 0), c := new(m), into=c)
    agree(kp.gemv, a, y, c := new(m), beta=3, into=c)
    agree(kp.ger, x, y, c := new(k, k), alpha=2, into=c)
    agree(kp.linear, a, b.T, new(n), "silu", c := new(m, n), into=c)
    agree(kp.dot, x, y)
    agree(kp.nrm2, x)
    agree(kp.asum, y)
    agree(kp.scal, 3, a)
    agree(kp.axpy, 3, a, second(new(m, k)))
    agree(kp.axpy, 3, c := new(k), y, into=c)
    agree(kp.axpy, 3, x, c := new(k), into=c)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [1, 3, 70])
def test_a_nan_comes_through_and_stale_results_do_not(dtype, size):
    zeros, x = np.zeros(size, dtype), np.ones(size, dtype)
    x[-1] = np.nan
    square, blank = np.outer(x, x), np.outer(zeros, zeros)
    with kp.using(CBLAS):
        for result in [
            *(kp.dot(x, zeros), kp.nrm2(x), kp.asum(x), kp.scal(0, x), kp.axpy(0, x, zeros)),
            *(kp.gemv(square, zeros), kp.gemv(square.T, zeros), kp.gemv(blank, x)),
            *(kp.gemm(square, blank), kp.gemm(blank, square), kp.gemm(square, square, alpha=0)),
            *(kp.gemm(zeros[None], square), kp.gemm(square.T, zeros[:, None])),
            *(kp.ger(x, zeros), kp.ger(zeros, x)),
        ]:
            assert np.isnan(result.flat[-1])
        assert kp.nrm2(np.full(size, np.inf, dtype)) == np.inf
        for extreme in np.finfo(dtype).max / 100, np.finfo(dtype).tiny * 100:
            assert kp.nrm2(np.full(size, extreme)) / extreme == pytest.approx(size**0.5)
        assert not kp.gemv(blank, zeros, out=x).any()
        assert not kp.gemm(blank, blank, out=square).any()
