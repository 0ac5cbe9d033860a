"""Finds plugins by their entry points, on first use, and keeps a broken one from doing harm."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import pluggy

from kernport.backend import FALLBACK, Backend, check_backend
from kernport.errors import InvalidArgument, PluginWarning

T = TypeVar("T")

GROUP = "kernport"

hookimpl = pluggy.HookimplMarker(GROUP)
hookspec = pluggy.HookspecMarker(GROUP)


class Hooks:
    """What a module named in the entry-point group `kernport` may implement."""

    @hookspec
    def kernport_backends(self) -> Iterable[Backend]:  # type: ignore[empty-body]
        """The plugin's backends, the unavailable ones too."""

    @hookspec
    def kernport_commands(self) -> Iterable[Any]:  # type: ignore[empty-body]
        """click commands to add to the `kernport` program."""

    @hookspec
    def kernport_families(self) -> Iterable[Any]:  # type: ignore[empty-body]
        """Families of language models for kernport-llm, each a `kernport_llm.families.Family`."""


@contextmanager
def _isolated(plugin: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = f"kernport left out the plugin {plugin!r}: {type(error).__name__}: {error}"
        warnings.warn(message, PluginWarning, stacklevel=1)


@cache
def _manager() -> pluggy.PluginManager:
    from importlib_metadata import entry_points

    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(Hooks)
    for entry_point in sorted(entry_points(group=GROUP), key=lambda each: each.name):
        with _isolated(entry_point.name):
            manager.register(entry_point.load(), entry_point.name)
    return manager


def collect(hook: str, check: Callable[[Any], T]) -> list[T]:
    """What every plugin offers through a hook. One that fails a check offers nothing."""
    offers: list[T] = []
    for implementation in getattr(_manager().hook, hook).get_hookimpls():
        with _isolated(implementation.plugin_name):
            offers += [check(offer) for offer in implementation.function() or ()]
    return offers


@cache
def _installed() -> tuple[Backend, ...]:
    names = set()

    def check(offer: object) -> Backend:
        backend = check_backend(offer)
        if backend.name in names:
            raise InvalidArgument(f"another backend is already named {backend.name!r}")
        names.add(backend.name)
        return backend

    found = collect("kernport_backends", check)
    return (*sorted(found, key=lambda backend: -backend.priority), FALLBACK)


def backends() -> list[Backend]:
    """Every installed backend, available or not, from the highest priority to the fallback."""
    return list(_installed())
