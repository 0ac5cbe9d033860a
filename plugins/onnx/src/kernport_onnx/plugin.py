"""What this package adds to kernport."""

from typing import TYPE_CHECKING

import kernport as kp

if TYPE_CHECKING:
    import click


@kp.hookimpl
def kernport_commands() -> "list[click.Command]":
    from kernport_onnx.codegen.command import codegen
    from kernport_onnx.commands import group

    group.add_command(codegen)
    return [group]
