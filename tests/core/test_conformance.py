import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import kernport as kp
from kernport.backend import OPERATIONS
from kernport.conformance import CASES, TABLE, check_case, example_calls
from tests.core.stand_in import StandIn
from tests.helpers import backend_names


def outcomes(backend, function, cases=CASES):
    return [(case, check_case(backend, case)) for case in cases if case.function == function]


each_function = pytest.mark.parametrize("function", sorted({case.function for case in CASES}))


def failures(name, function, cases):
    backend = {each.name: each for each in [*kp.backends(), StandIn()]}[name]
    return [each for each in outcomes(backend, function, cases) if each[1].status == "failed"]


@each_function
@pytest.mark.parametrize("name", [*backend_names(), "stand-in"])
def test_backends_conform(name, function):
    assert failures(name, function, TABLE) == []


@pytest.mark.slow
@each_function
@pytest.mark.parametrize("name", [backend_names()[0], "stand-in"])
def test_and_on_the_grids_too(name, function):
    """The backends behind the first share its kernels, and would compile them all again."""
    assert failures(name, function, [case for case in CASES if case not in TABLE]) == []


def test_every_public_operation_has_cases_and_the_fallback_skips_none():
    covered = {case.function for case in CASES} | {"elementwise"}
    assert covered == set(kp.operations.__all__)
    assert {call.operation for case in CASES for call in example_calls(case)} == set(OPERATIONS)
    assert {check_case(kp.backends()[-1], case).status for case in CASES} == {"passed"}


class Faulty(kp.Backend):
    name = "faulty"

    def __init__(self, fault):
        self.fault = fault

    def softmax(self, x, axis=-1, out=None):
        self.fault(x, super().softmax(x, axis, out))
        return out


def wrong_tail(x, out):
    out[..., -1] = 0


def write_past_the_end(x, out):
    as_strided(out, (out.size + 1,), (out.itemsize,))[-1] = 0


def changed_input(x, out):
    x[...] = 0


def lost_nan(x, out):
    np.copyto(out, 0, where=np.isnan(out))


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        (wrong_tail, "NMSE"),
        (write_past_the_end, "wrote outside out"),
        (changed_input, "changed its argument"),
        (lost_nan, "lost a NaN"),
    ],
)
def test_planted_faults_are_caught(fault, symptom):
    found = [outcome for _, outcome in outcomes(Faulty(fault), "softmax")]
    assert any(status == "failed" and symptom in detail for status, detail in found)


def test_a_recordable_method_that_reads_its_data_at_capture_is_caught():
    class Cheat(StandIn):
        @kp.recordable
        def rms_norm(self, x, weight=None, eps=1e-5, axis=-1, out=None):
            return super().rms_norm(
                kp.to_device(np.asarray(x), self.device), weight, eps, axis, out
            )

    _, outcome = outcomes(Cheat(), "rms_norm")[1]
    assert outcome.detail.startswith("replayed on new inputs, NMSE")


def test_an_unchecked_index_is_caught():
    class Trusting(kp.Backend):
        name = "trusting"

        def gather_rows(self, table, indices, out=None):
            return super().gather_rows(table, indices % table.shape[0], out)

    found = [outcome for case, outcome in outcomes(Trusting(), "gather_rows") if case.hostile]
    assert found
    assert all("without raising" in outcome.detail for outcome in found)
