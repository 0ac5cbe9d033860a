import kernport as kp
from kernport_jit.backend import Portable


@kp.hookimpl
def kernport_backends() -> list[kp.Backend]:
    return [Portable()]
