"""`kernport onnx`. Each command imports what it needs, so that the others start quickly."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click


@click.group("onnx")
def group() -> None:
    """Run, profile and export ONNX models."""


def _assignments(convert: Callable[[str], Any]) -> Callable[..., dict[str, Any]]:
    def parse(_context: click.Context, option: click.Option, texts: list[str]) -> dict[str, Any]:
        pairs = [text.partition("=") for text in texts]
        if not all(name and value for name, _, value in pairs):
            raise click.BadParameter(f"write it as {option.metavar}")
        return {name: convert(value) for name, _, value in pairs}

    return parse


model_argument = click.argument("model", type=click.Path(path_type=Path))

dim_option = click.option(
    "--dim",
    "dimensions",
    multiple=True,
    metavar="NAME=N",
    callback=_assignments(click.IntRange(0)),
    help="The size of a named dimension.",
)

input_option = click.option(
    "--input",
    "files",
    multiple=True,
    metavar="NAME=FILE",
    callback=_assignments(Path),
    help="An input, from a .npy file.",
)
