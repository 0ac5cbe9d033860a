"""What this package adds to kernport."""

import kernport as kp
from kernport_gpu.backend import Gpu

KERNPORT_API = 1


@kp.hookimpl
def kernport_backends() -> list[kp.Backend]:
    return [Gpu()]
