"""Numbers reach kernels at run time, so new values of them compile nothing."""

from unittest.mock import patch

import numpy as np
import pytest

import kernport as kp
from kernport.conformance import CASES, example_calls
from kernport_graph import jit
from kernport_jit.backend import Portable
from kernport_jit.prebuilt.build import Catalog
from tests.helpers import nmse, normal
from tests.run_time_numbers import NUMBERS, X, check_calls_with


def check_jitted_with(s, w=normal(32, 16)):  # noqa: B008
    x = normal(5, 32)
    assert nmse(jit(lambda x, s: kp.tanh((x @ w) * s))(x, float(s)), np.tanh(x @ w * s)) < 1e-10


def check_integers_with(s):
    x, n = np.arange(40, dtype=np.int32) + 2**30, int(10 * s)
    np.testing.assert_array_equal(kp.elementwise(X * n + 3, x), x * n + 3, strict=True)


@pytest.mark.parametrize("check", [check_calls_with, check_jitted_with, check_integers_with])
def test_one_kernel_serves_every_number(check):
    with kp.using(backend := Portable()):
        for _ in range(3):  # A repeated call compiles what its shortcut needs.
            check(0.1)
        with patch.object(backend.library, "load", side_effect=AssertionError):
            for s in NUMBERS:
                check(s)


def test_a_division_by_a_power_of_two_becomes_a_product():
    assert (X / -4).parametrized() == (X * kp.Expression.input(1), (-0.25,))
    assert (4 / X).parametrized() == (kp.Expression.input(1) / X, (4.0,))


@pytest.mark.parametrize("by", [2, -0.125, 3, 0, np.inf, *2.0 ** np.array([-149, -128, 126, 127])])
def test_a_division_by_a_constant_has_the_bits_of_numpy(by):
    x = np.ldexp(normal(275), np.arange(-150, 125, dtype=np.int32))
    with kp.using(Portable()), np.errstate(all="ignore"):
        np.testing.assert_array_equal(kp.elementwise(X / by, x), x / np.float32(by), strict=True)


@pytest.mark.slow
def test_no_case_of_the_suite_has_a_number_compiled_in():
    backend = Portable()
    backend.library = Catalog(backend.library.isa)
    for call in (call for case in CASES for call in example_calls(case)):
        if not backend.declines(call):
            getattr(backend, call.operation)(*call.arguments, out=call.out)
    for routine, signature in backend.library.wanted:
        for each in signature:
            assert isinstance(each, bool) or not np.isscalar(each) or each == str(each), (
                routine.name
            )
            assert not getattr(each, "expression", X).parametrized()[1], routine.name
