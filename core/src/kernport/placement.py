"""Chooses where a large piece of work, such as a model, should live."""

from kernport.devices import HOST
from kernport.routing import current_route


def device_for(nbytes: int) -> str | None:
    """The name of the preferred device, other than the host, that has room for so many bytes.

    Only the backends in use count, so naming others in the settings keeps work on the host.
    """
    devices = dict.fromkeys(each.device for each in current_route().reachable)
    return next(
        (each.name for each in devices if each is not HOST and each.has_room(nbytes)),
        None,
    )
