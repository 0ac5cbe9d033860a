"""Long sums of terms of one sign, and values near the ends of float32, against float64."""

from functools import partial

import numpy as np
import pytest
from ml_dtypes import bfloat16

import kernport as kp
from kernport.conformance import reference
from tests.helpers import assert_close, normal
from tests.plugins.jit.targets import check, every_target, in_float64

pytestmark = every_target


def packed(w):
    return kp.quantize(w, {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}[w.dtype.name])


def along_rows(name, new, n):
    return name, new(2, n), 1


def along_columns(name, new, n):
    return name, new(n, 2), 0


ALONG_AN_AXIS = "sum", "mean", "softmax", "log_softmax"
#: Each takes a maker of arrays and the number of terms, and gives a call.
SUMS = {
    "gemv": lambda new, n: ("gemv", new(2, n), new(n)),
    "gemv down columns": lambda new, n: ("gemv", new(n, 3).T, new(n)),
    "gemm": lambda new, n: ("gemm", new(3, n), new(n, 2)),
    "gemm of a stack": lambda new, n: ("gemm", new(2, 1, n), new(n, 2)),
    "linear": lambda new, n: ("linear", new(17, n // 4), new(2, n // 4), new(2), "relu"),
    "linear, streaming": lambda new, n: ("linear", new(n), packed(new(2, n))),
    "linear, direct": lambda new, n: ("linear", new(9, n // 2), packed(new(2, n // 2))),
    "experts": lambda new, n: ("expert_linear", new(2, n), np.zeros(2, int), packed(new(2, n))),
    "dot": lambda new, n: ("dot", new(n), new(n)),
    "asum": lambda new, n: ("asum", new(n)),
    "nrm2": lambda new, n: ("nrm2", new(n)),
    **{name: partial(along_rows, name) for name in ALONG_AN_AXIS},
    **{f"{name} along 0": partial(along_columns, name) for name in ALONG_AN_AXIS},
    "l2_norm": lambda new, n: ("l2_norm", new(n)),
    "l2_norm along 0": lambda new, n: ("l2_norm", new(n, 2), 1e-12, 0),
    "rms_norm": lambda new, n: ("rms_norm", new(n), new(n)),
    "rms_norm along 0": lambda new, n: ("rms_norm", new(n, 2), new(n), 1e-5, 0),
    "layer_norm": lambda new, n: ("layer_norm", new(n), new(n), new(n)),
    "layer_norm along 0": lambda new, n: ("layer_norm", new(n, 2), new(n), new(n), 1e-5, 0),
    "avg_pool2d": lambda new, n: ("avg_pool2d", new(1, 2, 150, 151), 150, 1),
    "pool2d_nhwc": lambda new, n: ("pool2d_nhwc", new(1, 150, 151, 2), "mean_inside", 150),
    "depthwise": lambda new, n: ("conv1d", new(1, 1, 20_003), new(1, 1, 20_000)),
    "conv2d": lambda new, n: ("conv2d", new(1, n // 8, 2, 3), new(2, n // 8, 2, 2)),
    "conv2d_nhwc": lambda new, n: ("conv2d_nhwc", new(1, 2, 3, n // 4), packed(new(2, n)), 2),
    "decode": lambda new, n: ("attention", new(1, 1, 1, 2), new(1, 1, n, 2), new(1, 1, n, 3)),
    "prefill": lambda new, n: (
        ("attention", new(1, 1, 16, 2), new(1, 1, n // 2, 2), new(1, 1, n // 2, 3))
    ),
}


def maker(rng, constant, dtype=np.float32, step=1):
    """Equal terms round the same way every time, which is the worst case."""

    def new(*shape):
        room = (*shape[:-1], shape[-1] * abs(step))
        values = np.full(room, rng.uniform(0.1, 1)) if constant else rng.random(room)
        return values.astype(dtype)[..., ::step]

    return new


@pytest.mark.parametrize("name", SUMS)
def test_equal_terms(target, name):
    with kp.using(target):
        check(*SUMS[name](maker(np.random.default_rng(0), constant=True), 600_000))


@pytest.mark.slow
def test_any_terms_in_any_dtype_and_stride(target, search):
    def one(seed):
        rng = np.random.default_rng(seed)
        dtype = [np.float32, np.float32, np.float16, bfloat16][rng.integers(4)]
        new = maker(rng, rng.integers(2), dtype, rng.choice([1, 1, 2, -1]))
        name, *arguments = SUMS[rng.choice([*SUMS])](new, 8 * int(10 ** rng.uniform(1, 5.5)))
        wanted = in_float64(name, *arguments)
        # Taken as float32, since a narrow result's own rounding would hide that of the sum.
        found = getattr(kp, name)(*arguments, out=np.empty(wanted.shape, np.float32))
        assert_close(found, wanted.astype(np.float32), 1e-10)

    with kp.using(target):
        search(one, 25)


def test_gemv_over_ten_million_values(target):
    x = np.random.default_rng(0).random(10**7, np.float32)
    with kp.using(target):
        check("gemv", x[None], x[::-1].copy())


@pytest.mark.parametrize("axis", [0, 1])
def test_norms_of_lines_that_are_huge_tiny_or_far_from_zero(target, axis):
    scales = np.float32([1, 5e37, 1e25, 1e-22, 1e-30, 1e-41, 1, 1, 1, 1])[:, None]
    lines = normal(10, 77) * scales + np.float32([0] * 6 + [30, 1e3, 1e6, 0])[:, None]
    x = np.ascontiguousarray(lines.swapaxes(1, axis))
    with kp.using(target):
        for name in "l2_norm", "rms_norm", "layer_norm":
            for eps in 0, 1e-65, 1e-5:
                found = getattr(kp, name)(x, eps=eps, axis=axis).swapaxes(1, axis)
                wanted = getattr(reference, name)(lines.astype(float), eps=eps)
                for pair in zip(found, wanted, strict=True):
                    # A result that is itself subnormal has few digits.
                    assert_close(*pair, 1e-10 if abs(pair[1]).max() > 1e-30 else 1e-3)
        for line in lines[2:5]:
            check("nrm2", line)


@pytest.mark.parametrize("power", [-1000, -520, -470, -460, 0, 500, 1000])
def test_norms_in_float64_scale_with_their_input(target, power):
    x, scale = normal(3, 40, dtype=np.float64), 2.0**power
    with kp.using(target):
        norm, normed = kp.nrm2(x[0] * scale), kp.l2_norm(x * scale, eps=0, axis=0)
    np.testing.assert_allclose(norm / scale, np.linalg.norm(x[0]), rtol=1e-14)
    np.testing.assert_allclose(normed, x / np.linalg.norm(x, axis=0), rtol=1e-14)


def test_long_sums_do_not_depend_on_the_threads_or_the_other_rows(target, restore_threads):
    if target == "fallback":
        pytest.skip("NumPy's BLAS promises neither")
    x, w = normal(20, 140_000), kp.quantize(normal(9, 140_000), "f32")
    with kp.using(target):
        results = []
        for threads in 1, 3:
            kp.set_threads(threads)
            results += kp.linear(x, w)[:2], kp.linear(x[:2], w)
    assert len({each.tobytes() for each in results}) == 1
