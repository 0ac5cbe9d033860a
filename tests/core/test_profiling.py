from unittest.mock import patch

import pytest

import kernport as kp
from kernport_graph import jit
from tests.core.stand_in import StandIn
from tests.helpers import normal


def rows_of(profile):
    with patch.object(kp.profiling, "roofs_of", return_value={"memory": 1e10, "int8": 1e9}):
        return {row["operation"]: row for row in profile.rows()}


def test_direct_calls_and_graphs_are_timed_operation_by_operation():
    x, w = normal(3, 64), kp.quantize(normal(64, 64), "q4_0")
    block = jit(lambda x: kp.linear(kp.linear(kp.softmax(x), w), w))
    wanted = block(x)
    with kp.profile() as profile:
        for _ in range(4):
            kp.softmax(x)
        assert (block(x) == wanted).all()
    block(x)
    rows = rows_of(profile)
    assert {name: row["calls"] for name, row in rows.items()} == {"softmax": 5, "linear q4_0": 2}
    assert sum(row["share"] for row in rows.values()) == pytest.approx(1)
    linear = rows["linear q4_0"]
    assert (linear["backend"], linear["roof"]) == (kp.which("linear", x, w), "int8")
    assert linear["of roof"] * linear["ms"] == pytest.approx(2 * 2 * 3 * 64 * 64 / 1e6)


def test_a_detour_by_way_of_the_host_shows():
    with kp.using(backend := StandIn()), kp.profile() as profile:
        kp.softmax(kp.to_device(normal(8), backend.device))
    assert rows_of(profile)["softmax (data moved)"]["backend"] == "fallback"


def test_a_profile_goes_on_where_backends_are_named():
    traces = []
    function = jit(lambda x: traces.append(1) or kp.softmax(x))
    with kp.profile() as profile:
        for _ in range(3):
            with kp.using("fallback"):
                function(normal(8))
    row = rows_of(profile)["softmax"]
    assert (row["backend"], row["calls"], len(traces)) == ("fallback", 3, 1)
