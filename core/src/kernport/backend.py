"""What a plugin subclasses to take operations over."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

from kernport.blas import Blas
from kernport.calls import Call
from kernport.compute import Compute
from kernport.devices import HOST, Device
from kernport.errors import DTypeError, contained

if TYPE_CHECKING:
    from kernport.export import Exporter

Method = TypeVar("Method", bound=Callable[..., Any])

OPERATIONS = tuple(name for name in {**vars(Compute), **vars(Blas)} if not name.startswith("_"))


class Recording(ABC):
    """A backend's launches, kept so that one call can run them again on the same memory.

    It keeps alive every buffer that they touch, and serves one caller at a time.
    """

    @abstractmethod
    def capture(self, operation: Callable[[], object]) -> None:
        """Call one recordable method, and append its launches instead of running them."""

    @abstractmethod
    def replay(self) -> None:
        """Run everything captured, in order."""

    def share(self, scratch: list[Any]) -> None:  # noqa: B027
        """Offers a list in which to keep temporary memory. No two that share one run at once."""

    def relocatable(self, arguments: Sequence[Any]) -> Callable[[tuple[Any, ...]], None] | None:
        """A replay that takes other host arrays, of the same layouts, in the places of these.

        Any number of threads may call it at once. Offering one makes direct calls quicker.
        """
        return None

    def fingerprinter(self) -> Callable[[tuple[Any, ...]], Hashable] | None:
        """A quicker way than Python's to recognize the arguments of a call that has come before.

        It gives None, or a key that is equal only for the same objects, floats of the same bits,
        and arrays of the same dtype object, shape, strides and alignment.
        """
        return None


def recordable(method: Method) -> Method:
    """Promise that a method touches the contents of its arrays only through launches.

    Anything else that it did with them would happen once, at capture, and never at replay.
    """
    method.recordable = True  # type: ignore[attr-defined]
    return method


class Backend(Compute, Blas):
    """Overrides as few operations as it likes. For each call, the highest priority wins."""

    name: str = "fallback"
    #: Below 0, it runs only where it is named: in `kernport.using` or in the settings.
    priority: int = 0
    device: Device = HOST
    #: Operations whose `out` may also be a transposed view with contiguous rows, in a graph.
    writes_transposed: frozenset[str] = frozenset()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if isinstance(probe := vars(cls).get("reason"), property | cached_property):
            cls.reason = property(partial(_reason_or_failure, probe))  # type: ignore[assignment]

    @property
    def reason(self) -> str | None:
        """Why the backend cannot run on this machine, or None if it can."""
        return None

    @property
    def available(self) -> bool:
        return self.reason is None

    @property
    def details(self) -> str:
        """What an available backend runs on, in a few words."""
        return ""

    @property
    def features(self) -> frozenset[str]:
        """What the hardware offers to `kernport.require`."""
        return frozenset()

    def roofs(self) -> dict[str, float]:
        """Measure the hardware's limits: "memory" in bytes a second, and operations a second
        under "float32" and "int8". A multiply-add counts as two."""
        return {}

    def declines(self, call: Call) -> str | None:
        """Why the next backend should take this call, or None to take it.

        The answer is remembered, so it may depend on shapes, dtypes, formats and options,
        but not on strides or contents.
        """
        return None

    def recording(self) -> Recording:
        """An empty recording. Only a backend with `recordable` methods is asked for one."""
        raise NotImplementedError(f"{self.name} has recordable methods but no recording()")

    @property
    def targets(self) -> Sequence[str]:
        """The machines that it can export its kernels for, even where it cannot run itself."""
        return ()

    def exporter(self, target: str | None) -> "Exporter | None":
        """A new exporter for one of `targets`, or for this machine. None if it has none."""
        return None

    def implements(self, operation: str) -> bool:
        return getattr(type(self), operation) is not getattr(Backend, operation)

    def __repr__(self) -> str:
        return f"<backend {self.name}>"


def _reason_or_failure(probe: Any, backend: Backend) -> Any:
    """A probe that raises makes its backend unavailable, and is not tried again."""
    state = vars(backend)
    if "_failure" not in state:
        with contained(f"the backend {backend.name!r}", partial(state.setdefault, "_failure")):
            return probe.__get__(backend)
    return state["_failure"]


class Fallback(Backend):
    """The interfaces' own methods: the last resort of every call."""

    details = "NumPy"

    def implements(self, operation: str) -> bool:
        return True


FALLBACK = Fallback()


def check_backend(backend: object) -> Backend:
    """Refuse a backend that dispatch could not call as it calls the interfaces."""
    if not isinstance(backend, Backend):
        raise DTypeError(f"{backend!r} is not an instance of kernport.Backend")
    if backend.name == FALLBACK.name and backend is not FALLBACK:
        raise DTypeError(f"{type(backend).__name__} needs a name of its own")
    for member, kind in ("name", str), ("priority", int), ("device", Device):
        if not isinstance(getattr(backend, member), kind):
            raise DTypeError(f"{type(backend).__name__}.{member} must be of type {kind.__name__}")
    for operation in filter(backend.implements, OPERATIONS):
        found, wanted = (_parameters(getattr(owner, operation)) for owner in (backend, FALLBACK))
        if found != wanted:
            raise DTypeError(
                f"{type(backend).__name__}.{operation}{found} must have the signature {wanted}"
            )
    return backend


def _parameters(method: Callable[..., Any]) -> inspect.Signature:
    parameters = inspect.signature(method).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
