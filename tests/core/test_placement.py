import kernport as kp
from kernport.placement import device_for
from tests.core.stand_in import StandIn


def with_room(name, room):
    backend = StandIn()
    backend.device.name, backend.device.has_room = name, lambda nbytes: nbytes <= room
    return backend


def test_the_first_device_with_room_is_chosen():
    with kp.using(StandIn(), with_room("small", 10), with_room("large", 100)):
        assert [device_for(nbytes) for nbytes in (10, 11, 101)] == ["small", "large", None]


def test_the_host_is_never_the_answer():
    with kp.using("fallback"):
        assert device_for(0) is None
