"""Finds plugins by their entry points, on first use, and keeps a broken one from doing harm."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar, overload

from kernport.backend import FALLBACK, Backend, check_backend
from kernport.errors import InvalidArgument, SettingError, Unsupported, contained, unknown
from kernport.formats import added_formats
from kernport.once import once
from kernport.settings import settings

if TYPE_CHECKING:
    from importlib_metadata import EntryPoint
    from pluggy import PluginManager

T = TypeVar("T")

GROUP = "kernport"

#: Rises with each change that would break a plugin. A plugin states its own as `KERNPORT_API`.
API_VERSION = 1


@overload
def hookimpl(function: T, /) -> T: ...
@overload
def hookimpl(**options: Any) -> Callable[[T], T]: ...
def hookimpl(*function: Any, **options: Any) -> Any:
    """Marks a plugin's function as one of `kernport.hooks.Hooks`. The options are pluggy's."""
    from pluggy import HookimplMarker

    return HookimplMarker(GROUP)(*function, **options)


@contextmanager
def _isolated(manager: "PluginManager", plugin: str) -> Iterator[None]:
    """Runs a plugin's code. Its own calls go to the fallback, as the route is not known yet."""
    from kernport.dispatch import intercepting
    from kernport.routing import on_fallback

    with (
        contained(f"the plugin {plugin!r}", lambda _: manager.unregister(name=plugin)),
        intercepting(None),
        on_fallback(),
    ):
        yield


@cache
def entry_points() -> "list[EntryPoint]":
    """Read one distribution at a time, so that damaged metadata hides no other plugin."""
    from importlib_metadata import distributions

    found: dict[tuple[str, str], EntryPoint] = {}
    for distribution in distributions():
        with contained(f"a distribution in {distribution.locate_file('')}"):
            if f"[{GROUP}]" in (distribution.read_text("entry_points.txt") or ""):
                offered = distribution.entry_points.select(group=GROUP)
                found |= {(each.name, each.value): each for each in offered}
    return [found[key] for key in sorted(found)]


@once
def _manager() -> "PluginManager":
    from pluggy import PluginManager

    from kernport.hooks import Hooks

    names, disabled = [each.name for each in entry_points()], settings().disable
    for name in set(disabled).difference(names):
        problem = unknown("plugin", name, names)
        raise SettingError(f"the disable setting (KERNPORT_DISABLE): {problem}")
    manager = PluginManager(GROUP)
    manager.add_hookspecs(Hooks)
    for each in entry_points():
        if each.name not in disabled:
            label = each.name if names.count(each.name) == 1 else f"{each.name} = {each.value}"
            with _isolated(manager, label):
                _register(manager, each.load(), label)
    return manager


def _register(manager: "PluginManager", plugin: object, name: str) -> None:
    from kernport.hooks import NAMES

    if (version := getattr(plugin, "KERNPORT_API", 1)) != API_VERSION:
        raise Unsupported(f"it was written for plugin API {version!r}, and this is {API_VERSION}")
    manager.register(plugin, name)
    if not (callers := manager.get_hookcallers(plugin)):
        raise InvalidArgument("it has no function marked with @kernport.hookimpl")
    for caller in callers:
        if not caller.has_spec() and not all(each.optionalhook for each in caller.get_hookimpls()):
            raise InvalidArgument(unknown("hook", caller.name, NAMES))


def collect(hook: str, check: Callable[[Any], T], taken: Iterable[str] = ()) -> list[T]:
    """What every plugin offers through a hook, each under a `name` that no other has.

    A plugin that fails offers nothing, here or through any hook that is asked later.
    """
    offers: list[T] = []
    names = set(taken)
    for implementation in getattr(_manager().hook, hook).get_hookimpls():
        with _isolated(_manager(), implementation.plugin_name):
            own: dict[str, T] = {}
            for offer in implementation.function() or ():
                checked: Any = check(offer)
                if checked.name in names or checked.name in own:
                    raise InvalidArgument(f"something else is already named {checked.name!r}")
                own[checked.name] = checked
            offers += own.values()
            names.update(own)
    return offers


@once
def _installed() -> tuple[Backend, ...]:
    added_formats()  # Nothing else would ask for one that has the name of a format of ours.
    found = collect("kernport_backends", check_backend, [FALLBACK.name])
    return (*sorted(found, key=lambda backend: -backend.priority), FALLBACK)


def backends() -> list[Backend]:
    """Every installed backend, available or not, from the highest priority to the fallback."""
    return list(_installed())
