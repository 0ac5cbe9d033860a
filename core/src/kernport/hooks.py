"""The hooks through which plugins extend kernport."""

from collections.abc import Iterable
from typing import Any

import pluggy

from kernport.backend import Backend
from kernport.formats import Format
from kernport.plugins import GROUP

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
    def kernport_formats(self) -> Iterable[Format]:  # type: ignore[empty-body]
        """Storage formats for `Weights`, each with its `decode`."""

    @hookspec
    def kernport_block_formats(self) -> Iterable[Any]:  # type: ignore[empty-body]
        """How formats unpack in the kernels of kernport-jit, each a `kernport_jit.BlockFormat`."""

    @hookspec
    def kernport_families(self) -> Iterable[Any]:  # type: ignore[empty-body]
        """Families of language models for kernport-llm, each a `kernport_llm.families.Family`."""


NAMES = [name for name in vars(Hooks) if name.startswith(GROUP)]
