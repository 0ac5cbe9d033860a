"""`kernport onnx codegen`."""

from pathlib import Path

import click

import kernport as kp
from kernport_onnx.commands import dim_option, model_argument


@click.command()
@model_argument
@click.option(
    "--output",
    "-o",
    "folder",
    required=True,
    metavar="DIR",
    type=click.Path(path_type=Path),
    help="The folder to write to.",
)
@click.option("--target", default="host", show_default=True, help="A processor plugin or a tier.")
@dim_option
@click.option("--name", default="model", show_default=True, help="The prefix of C identifiers.")
def codegen(model: Path, folder: Path, target: str, dimensions: dict[str, int], name: str) -> None:
    """Write a model as a C program that needs only libc and libm."""
    from kernport_onnx.codegen.model import export_model

    kp.set_threads(1)  # Kernels cut their work to suit the threads, and the program has one.
    for kept in export_model(model, folder, target, dimensions, name):
        click.echo(f"Kept {folder / kept}, which has been edited.")
    click.echo(f"Wrote {folder}. Run `make` there to build the example.")
