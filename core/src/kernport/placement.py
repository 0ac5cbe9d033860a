"""Chooses where a large piece of work, such as a model, should live."""

from collections.abc import Collection

import numpy as np

from kernport.backend import Backend
from kernport.calls import Call
from kernport.devices import HOST, Device
from kernport.dtypes import FLOAT32
from kernport.routing import current_route
from kernport.weights import Weights


def device_for(nbytes: int, matrices: Collection[Weights] = ()) -> str | None:
    """The name of the preferred device, other than the host, that has room for so many bytes.

    It must also multiply by each of the matrices itself, since going by way of the host is slower
    than staying there. Only the backends in use count, so naming others keeps work on the host.
    """
    backends = current_route().reachable

    def suits(device: Device) -> bool:
        own = [each for each in backends if each.device is device]
        has_kernels = all(any(_multiplies(each, w) for each in own) for w in matrices)
        return has_kernels and device.has_room(nbytes)

    devices = dict.fromkeys(each.device for each in backends)
    return next((each.name for each in devices if each is not HOST and suits(each)), None)


def _multiplies(backend: Backend, w: Weights) -> bool:
    rows, columns = w.shape
    arguments = np.empty((1, columns), FLOAT32), w, None, None, None
    call = Call("linear", arguments, (1, rows), FLOAT32, None)
    return backend.implements("linear") and backend.declines(call) is None
