import kernport as kp
from kernport_cblas.backend import Cblas

KERNPORT_API = 1


@kp.hookimpl
def kernport_backends() -> list[kp.Backend]:
    return [Cblas()]
