import kernport as kp
from kernport_jit.backend import Portable

KERNPORT_API = 1


@kp.hookimpl
def kernport_backends() -> list[kp.Backend]:
    return [Portable()]
