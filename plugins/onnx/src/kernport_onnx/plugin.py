"""What this package adds to kernport."""

from typing import TYPE_CHECKING

import kernport as kp

if TYPE_CHECKING:
    import click

KERNPORT_API = 1


@kp.hookimpl
def kernport_commands() -> "list[click.Command]":
    from kernport_onnx.codegen.command import codegen
    from kernport_onnx.commands import group

    group.add_command(codegen)
    return [group]
