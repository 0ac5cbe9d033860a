"""The ahead-of-time route, with this machine as its target, where it is quick to run."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernport as kp
from kernport.conformance import CASES, check_case, example_calls
from kernport.primitives import PRIMITIVES
from kernport_jit.backend import Portable
from kernport_jit.prebuilt.backend import PrebuiltBackend
from kernport_jit.prebuilt.build import build_libraries
from tests.helpers import normal

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    class Here(PrebuiltBackend):
        name, folder = "here", tmp_path_factory.mktemp("libraries")

    build_libraries(Here.folder, [isa := Portable().detect()])
    return Here(isa)


def test_it_passes_every_case_but_those_of_integer_arithmetic(backend):
    outcomes = [(case, check_case(backend, case)) for case in CASES]
    others = [(case, outcome) for case, outcome in outcomes if outcome.status != "passed"]
    assert {outcome for _, outcome in others} == {
        ("skipped", "no kernel was built for arithmetic on integers")
    }
    for case, _ in others:
        assert example_calls(case)[0].operation in ("copy", "elementwise"), case


def applications(operands):
    return st.one_of(
        st.builds(kp.Expression, st.just(name), *[operands] * PRIMITIVES[name].arity)
        for name in ("add", "multiply", "divide", "negative", "maximum", "exp", "tanh", "where")
    )


@given(st.recursive(st.integers(0, 2).map(kp.Expression.input), applications, max_leaves=12))
def test_a_chain_gives_what_a_fused_kernel_gives(backend, formula):
    operands = [normal(3, 2500), normal(2500, 3, dtype=np.float16).T, normal(3, 1)][: formula.arity]
    results = []
    for each in backend, "portable":
        with kp.using(each):
            assert kp.which("elementwise", formula, *operands) != "fallback"
            results.append(kp.elementwise(formula, *operands))
    np.testing.assert_array_equal(*results)


def test_a_variant_that_was_not_built_goes_to_the_next_backend(backend):
    q, k, v = normal(1, 1, 2, 8), normal(1, 1, 3, 8), normal(1, 1, 3, 8, dtype=np.float16)
    formula = kp.Expression.input(0)
    for _ in range(1100):
        formula = -formula
    with kp.using(backend):
        assert kp.which("attention", q, k, k) == "here"
        assert kp.which("attention", q, k, v) == kp.which("elementwise", formula, q) == "fallback"
