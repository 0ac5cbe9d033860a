import math

import numpy as np
import pytest

from kernport_jit import CpuBackend, Isa, Kernel
from kernport_jit import language as kl
from kernport_jit.language import functions
from kernport_jit.language.types import f64
from tests.plugins.jit.test_language import NATIVE, launch, same_floats


class Baseline(CpuBackend):
    """With no features beyond the architecture's first. On x86-64, `fma` then rounds twice."""

    name = "baseline"

    def detect(self):
        return Isa(self.name)


BACKENDS = [*NATIVE, Baseline()]
pytestmark = pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)

erf, erfc = (np.vectorize(each, otypes=[float]) for each in (math.erf, math.erfc))


def gated(x, z):
    return x / (1 + np.exp(-z))


UNARY = {
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "erf": erf,
    "sigmoid": lambda x: gated(1, x),
    "softplus": lambda x: np.logaddexp(x, 0),
    "silu": lambda x: gated(x, x),
    "gelu": lambda x: x * erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: gated(x, math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
}
EXACT = UNARY | {"power": np.power}

EDGES = np.float32([0, 1e-45, 2**-127, 2**-126, 0.5, 1, 1.5, 2, 3, 2**23 + 1, 2**24, 3e38, np.inf])
SPECIAL = np.float32([*EDGES, *-EDGES, np.nan])
STRIDE = np.arange(0, 2**32, 16411, dtype=np.uint32).view(np.float32)


@Kernel
def apply(_, function, out, *inputs):
    for span in kl.spans(out.shape[0]):
        out.data[span] = function(*(each.data[span] for each in inputs))


def computed(backend, name, *inputs):
    out, batch = np.empty_like(inputs[0]), backend.recording()
    batch.launch(apply, 1, 1, getattr(functions, name), out, *inputs)
    batch.replay()
    return out


@np.errstate(all="ignore")
def errors(backend, name, *inputs):
    """In ULP. A wrong sign, infinity or NaN counts as infinitely many."""
    found = computed(backend, name, *inputs)
    exact = EXACT[name](*(each.astype(np.float64) for each in inputs))
    rounded = exact.astype(np.float32)
    ulp = np.ldexp(1.0, np.frexp(np.maximum(abs(exact), 2.0**-126))[1] - 24)
    error = np.where(np.isfinite(rounded) | (found != rounded), abs(found - exact) / ulp, 0)
    error[np.isnan(error) | (np.signbit(found) != np.signbit(exact))] = np.inf
    return np.where(np.isnan(found) & np.isnan(exact), 0, error)


@pytest.mark.parametrize("name", UNARY)
def test_within_four_ulp_over_the_whole_range(backend, name):
    x = np.concatenate([SPECIAL, STRIDE, np.linspace(-110, 20, 50_001, dtype=np.float32)])
    assert errors(backend, name, x).max() < 4


@pytest.mark.parametrize("name", UNARY)
def test_zeros_and_infinities_give_exactly_the_limit(backend, name):
    x = np.float32([0, -0.0, np.inf, -np.inf])
    with np.errstate(all="ignore"):
        wanted = UNARY[name](x.astype(np.float64)).astype(np.float32)
    assert same_floats(computed(backend, name, x), wanted)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_angles_beside_a_multiple_of_half_pi_keep_their_digits(backend, name):
    x = np.float32([*np.arange(20_000) * (np.pi / 2), 16367173 * 2.0**72])
    assert errors(backend, name, x).max() < 4


def test_power_is_within_one_ulp_for_every_size_of_base_and_result(backend):
    x = np.concatenate([STRIDE, np.linspace(0.6, 1.5, 50_000, dtype=np.float32)])
    with np.errstate(all="ignore"):
        y = np.float32(np.random.default_rng(0).uniform(-155, 130, x.size) / np.log2(abs(x)))
        y[::2] = np.rint(y[::2])
    assert errors(backend, "power", x, y).max() < 1


def test_power_has_the_special_cases_of_c(backend):
    x, y = (each.ravel() for each in np.meshgrid(SPECIAL, SPECIAL))
    assert errors(backend, "power", x, y).max() < 1


def test_power_is_exact_where_the_result_can_be(backend):
    x, y = (each.ravel() for each in np.mgrid[-27:28, :6].astype(np.float32))
    assert (computed(backend, "power", x, y) == x.astype(int) ** y.astype(int)).all()


@pytest.mark.parametrize("name", ["log", "sin", "cos", "sigmoid", "silu", "power"])
def test_a_lane_does_not_depend_on_its_neighbours(backend, name):
    x = np.concatenate([SPECIAL, STRIDE])
    inputs = [x, np.full_like(x, 3)] if name == "power" else [x]
    order = np.random.default_rng(0).permutation(x.size)
    shuffled = computed(backend, name, *(each[order] for each in inputs))
    assert same_floats(shuffled, computed(backend, name, *inputs)[order])


def test_float64_keeps_its_digits(backend):
    def kernel(_, x, y, out):
        for span in kl.spans(out.shape[0]):
            out.data[span] = abs(x.data[span] / 0.1 + y.data[span].to(f64))

    x, y = np.linspace(-1, 1, 37), np.linspace(3, -2, 37, dtype=np.float32)
    assert (launch(backend, kernel, x, y, np.empty(37)) == abs(x / 0.1 + y)).all()
