import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import kernport as kp
from kernport.routing import Route
from tests.core.stand_in import StandIn
from tests.helpers import nmse, normal

X = normal(4, 6)


@given(st.data(), npst.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5))
def test_views_agree_with_numpy(data, shape):
    host = normal(*shape)
    array = kp.to_device(host, StandIn().device)
    key = data.draw(npst.basic_indices(shape, allow_newaxis=True))
    host, array = np.asarray(host[key]), array[key]
    order = data.draw(st.permutations(range(host.ndim)))
    host, array = host.transpose(order), array.transpose(order)
    np.testing.assert_array_equal(np.asarray(array), host, strict=True)

    divisors = [n for n in range(1, host.size + 1) if host.size % n == 0] or [1]
    target = data.draw(st.sampled_from(divisors)), 1, -1
    reshaped = array.reshape(target)
    np.testing.assert_array_equal(np.asarray(reshaped), host.reshape(target), strict=True)
    if host.size:
        assert (reshaped.storage is array.storage) == np.shares_memory(host.reshape(target), host)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x[4],
        lambda x: x[::0],
        lambda x: x[0, 0, 0],
        lambda x: x[[0, 1]],
        lambda x: x.reshape(5, -1),
        lambda x: x.transpose(0, 0),
        lambda x: x.swapaxes(0, 2),
        np.arcsin,
    ],
)
def test_a_bad_view_is_refused(misuse):
    with pytest.raises(kp.KernportError):
        misuse(kp.to_device(X, StandIn().device))


def test_results_stay_where_the_data_lives():
    with kp.using(backend := StandIn()):
        x = kp.to_device(X, backend.device)
        y = kp.rms_norm(x * x + x)
        assert y.device is backend.device
        assert (backend.device.bytes_written, backend.device.bytes_read) == (X.nbytes, 0)
    assert nmse(kp.to_device(y, "cpu"), kp.rms_norm(X * X + X)) < 1e-10


def test_an_operation_that_the_device_lacks_goes_by_way_of_the_host():
    with kp.using(backend := StandIn()):
        x = kp.to_device(X, backend.device)
        assert kp.which("softmax", x) == "fallback"
        assert (y := kp.softmax(x)).device is backend.device
    assert nmse(y, kp.softmax(X)) < 1e-10


def test_host_arrays_go_to_a_device_only_when_it_is_named():
    backend = StandIn()
    call = kp.Call("copy", (X,), X.shape, X.dtype, None)
    on_device = call._replace(arguments=(kp.to_device(X, backend.device),))
    route = Route([backend], named=False)
    assert (route.choose(call).name, route.choose(on_device).name) == ("fallback", "stand-in")
    with kp.using(backend):
        assert kp.which("add", X, X) == "stand-in"
        np.testing.assert_array_equal(kp.add(X, X), X + X, strict=True)


def test_writing_to_a_view_leaves_the_rest_alone():
    x, wanted = kp.to_device(X, StandIn().device), X.copy()
    x[::-2, 1:5:3] = wanted[::-2, 1:5:3] = normal(2, 2)
    np.testing.assert_array_equal(np.asarray(x), wanted)


def test_arrays_on_two_devices_do_not_mix():
    with pytest.raises(kp.InvalidArgument, match="on both"):
        kp.add(*(kp.to_device(X, StandIn().device) for _ in range(2)))
