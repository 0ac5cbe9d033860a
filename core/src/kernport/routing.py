"""Chooses the backend for each call, and remembers the choice."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import lru_cache
from itertools import chain
from typing import Any

from kernport.arguments import as_array
from kernport.backend import FALLBACK, OPERATIONS, Backend, check_backend
from kernport.calls import Call
from kernport.decompositions import Decomposed, parts
from kernport.devices import HOST, Array, Device, common_device, move
from kernport.errors import SettingError, Unsupported, unknown
from kernport.once import once
from kernport.plugins import backends
from kernport.settings import settings

MAX_REMEMBERED = 4096

Timer = Callable[[Backend, Call, Callable[[], None]], None]


class Route:
    """Backends in order of preference, ending with the fallback.

    Data stays where it lives if it can: a backend on another device takes a call only if it was
    named, and a call that its own device lacks goes by way of the host. A backend that an
    operation is pinned to is asked before all others. A fused operation goes to a backend whole
    only if none ahead of that one takes its parts.
    """

    def __init__(
        self, preferred: Iterable[Backend], named: bool, pins: Mapping[str, Backend] | None = None
    ) -> None:
        self.backends = tuple(dict.fromkeys([*preferred, FALLBACK]))
        self._named, self._pins = named, pins or {}
        #: The backend that no other comes before on the host, whatever the operation.
        self.first = None if pins else self.backends[0]
        #: If set, it runs each call's step, in order to time it.
        self.timer: Timer | None = None
        self.shortcuts: dict[Hashable, Any] = {}
        self.fingerprint: Callable[[tuple[Any, ...]], Hashable] = len  # Until a backend offers one.
        self._choices: dict[Hashable, Backend] = {}
        self._inner: dict[Route, Route] = {}

    def timed_by(self, timer: Timer) -> "Route":
        route = Route(self.backends, self._named, self._pins)
        route.timer = timer
        return route

    def within(self, route: "Route") -> "Route":
        """Another route, timed if this one is. Always the same, as traces are kept by route."""
        return self._inner.setdefault(route, route.timed_by(self.timer)) if self.timer else route

    def choose(self, call: Call) -> Backend:
        signature = call.signature()
        if (choice := self._choices.get(signature)) is None:
            if len(self._choices) >= MAX_REMEMBERED:
                self._choices.clear()
            choice = self._choices[signature] = self._decide(call)
        return choice

    def rank(self, backend: Backend, operation: str, home: Device = HOST) -> int:
        """How many backends come before this one for an operation, or -1 if it is pinned there."""
        if isinstance(backend, Decomposed):
            return self.rank(backend.lead, backend.part, home)
        if backend is self._pins.get(operation):
            return -1
        return [*self._candidates(home)].index(backend)

    def on(self, home: Device) -> "Route":
        """A route that treats any call as this one treats those on a device's arrays."""
        if self._named or home is HOST:
            return self
        return Route(self._candidates(home), named=True, pins=self._pins)

    def _decide(self, call: Call) -> Backend:
        pinned = filter(None, [self._pins.get(call.operation)])
        home = common_device([*call.arguments, call.out])
        whole = next(
            backend
            for backend in chain(pinned, self._candidates(home))
            if backend.implements(call.operation) and backend.declines(call) is None
        )
        if whole is not self.first or home is not HOST:
            rank = self.rank(whole, call.operation, home)
            for part in parts(call):
                lead = self.choose(part)
                if lead is not whole and self.rank(lead, part.operation, home) < rank:
                    return Decomposed(self.choose, lead, part.operation, home)
        return whole

    def _candidates(self, home: Device) -> Iterable[Backend]:
        if self._named:
            return self.backends
        return (each for where in (home, HOST) for each in self.reachable if each.device is where)

    @property
    def reachable(self) -> tuple[Backend, ...]:
        """Its own backends and, unless those were named, the ones on other devices.

        Those are not asked whether they are available, which would start a driver in every process.
        """
        elsewhere = () if self._named else (x for x in _by_default() if x.device is not HOST)
        return (*self.backends, *elsewhere)


_scoped: ContextVar[Route | None] = ContextVar("route", default=None)


def current_route() -> Route:
    return _scoped.get() or _default_route()


@once
def _default_route() -> Route:
    with _blaming("pin"):
        pins = {operation: _pinned(operation, name) for operation, name in settings().pin.items()}
    if not (names := settings().backends):
        on_host = (backend for backend in _by_default() if backend.device is HOST)
        return Route((backend for backend in on_host if backend.available), named=False, pins=pins)
    with _blaming("backends"):
        return Route(map(find_backend, names), named=True, pins=pins)


def _by_default() -> Iterator[Backend]:
    return (backend for backend in backends() if backend.priority >= 0)


def _pinned(operation: str, name: str) -> Backend:
    from kernport import operations

    if operation in operations.__all__ and operation not in OPERATIONS:
        raise Unsupported(f"{operation} runs as one of these operations: {', '.join(OPERATIONS)}")
    if operation not in OPERATIONS:
        raise Unsupported(unknown("operation", operation, OPERATIONS))
    if not (backend := find_backend(name)).implements(operation):
        raise Unsupported(f"the backend {name!r} has no {operation}")
    return backend


@contextmanager
def _blaming(setting: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise SettingError(f"the {setting} setting (KERNPORT_{setting.upper()}): {error}") from None


@lru_cache(64)
def _named_route(chosen: tuple[Backend, ...]) -> Route:
    return Route(map(check_backend, chosen), named=True)


def find_installed(wanted: str | Backend) -> Backend:
    """A backend, by name or as itself."""
    if isinstance(wanted, Backend):
        return wanted
    installed = {backend.name: backend for backend in backends()}
    if not isinstance(wanted, str) or wanted not in installed:
        raise Unsupported(unknown("backend", wanted, installed))
    return installed[wanted]


def find_backend(wanted: str | Backend) -> Backend:
    """An available backend, by name or as itself."""
    if not (backend := find_installed(wanted)).available:
        raise Unsupported(f"the backend {backend.name!r} is unavailable: {backend.reason}")
    return backend


@contextmanager
def using(*chosen: str | Backend) -> Iterator[None]:
    """Within this thread or task, try only these backends, in this order, and then the fallback."""
    route, outer = _named_route(tuple(map(find_backend, chosen))), _scoped.get()
    with routed(outer.within(route) if outer else route):
        yield


def on_fallback() -> AbstractContextManager[None]:
    """For calls that only prepare others. They compile nothing, and no profile counts them."""
    return routed(_named_route(()))


@contextmanager
def routed(route: Route) -> Iterator[None]:
    token = _scoped.set(route)
    try:
        yield
    finally:
        _scoped.reset(token)


def require(feature: str) -> None:
    """Raise `Unsupported` unless a backend in use has a hardware feature, such as "fp16"."""
    if not any(feature in backend.features for backend in current_route().backends):
        raise Unsupported(f"no backend in use on this machine has {feature}")


def device(wanted: str | Device) -> Device:
    """A device by its own name or by that of a backend that runs on it. The host is "cpu"."""
    if isinstance(wanted, Device):
        return wanted
    if wanted == HOST.name:
        return HOST
    for backend in (*current_route().backends, *backends()):  # One in use need not be installed.
        if wanted in (backend.name, backend.device.name):
            return find_backend(backend).device
    raise Unsupported(unknown("device", wanted, {each.device.name: None for each in backends()}))


def to_device(x: Any, where: str | Device) -> Array:
    """The array itself if it is on that device, or else a copy that is."""
    return move(as_array("x", x), device(where))
