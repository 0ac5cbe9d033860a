"""`kernport onnx`. Each command imports what it needs, so that the others start quickly."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import ZipFile

import click
import numpy as np

import kernport as kp
from kernport.dtypes import is_float
from kernport.errors import unknown

if TYPE_CHECKING:
    from kernport_onnx.signature import NodeArg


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


@group.command()
@model_argument
@input_option
@dim_option
@click.option("--output", "-o", type=click.Path(path_type=Path), help="Save the outputs as .npz.")
def run(
    model: Path, files: dict[str, Path], dimensions: dict[str, int], output: Path | None
) -> None:
    """Run a model once, and summarize its outputs.

    An input that no file gives is made up: random floats, or else ones.
    """
    from tabulate import tabulate

    from kernport_onnx import InferenceSession

    session = InferenceSession(model)
    results = session.run(None, _feeds(session.get_inputs(), files, dimensions))
    named = {each.name: x for each, x in zip(session.get_outputs(), results, strict=True)}
    rows = [[each.name, each.type, *_summary(named[each.name])] for each in session.get_outputs()]
    click.echo(tabulate(rows, ["output", "type", "shape", "values"], disable_numparse=True))
    if output:
        _save(named, output)


@group.command()
@model_argument
@input_option
@dim_option
@click.option("--by-node", is_flag=True, help="Give each node a row of its own.")
def profile(model: Path, files: dict[str, Path], dimensions: dict[str, int], by_node: bool) -> None:
    """Time each operation of one run, and show which backend ran it. Inputs are as for `run`."""
    from kernport_onnx import InferenceSession

    session = InferenceSession(model)
    feeds = _feeds(session.get_inputs(), files, dimensions)
    session.run(None, feeds)
    with kp.profile(by_label=by_node) as timings:
        session.run(None, feeds)
    click.echo(str(timings))


def _feeds(
    inputs: "list[NodeArg]", files: dict[str, Path], dimensions: dict[str, int]
) -> dict[str, Any]:
    names = {size: 1 for each in inputs for size in each.shape if isinstance(size, str)}
    if wrong := dimensions.keys() - names:
        raise kp.InvalidArgument(unknown("dimension", min(wrong), names))
    feeds = {name: _load(path) for name, path in files.items()}
    sizes: dict[Any, int] = {}
    for each in (each for each in inputs if each.name in feeds):
        sizes |= zip(each.shape, feeds[each.name].shape, strict=False)
    sizes = {name: sizes.get(name, 1) for name in names} | dimensions
    rng = np.random.default_rng(0)
    for each in (each for each in inputs if each.name not in feeds and each.is_numeric):
        shape = [size if isinstance(size, int) else sizes.get(size, 1) for size in each.shape]
        values = rng.standard_normal(shape) if is_float(each.dtype) else np.ones(shape)
        feeds[each.name] = np.asarray(values, each.dtype)
        click.echo(f"made up {each.name} with shape {shape}", err=True)
    return feeds


def _load(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file)
    except OSError as error:
        raise kp.FileError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, MemoryError) as error:
        raise kp.FormatError(f"{path} is no .npy file of numbers or text: {error}") from None


def _save(outputs: dict[str, Any], path: Path) -> None:
    """A sequence's elements are saved as NAME.0, NAME.1 and so on."""
    arrays: dict[str, Any] = {}
    for name, value in outputs.items():
        arrays |= (
            {f"{name}.{at}": x for at, x in enumerate(value)}
            if isinstance(value, list)
            else {name: value}
        )
    try:
        with ZipFile(path, "w") as archive:  # np.savez would refuse an output named "file".
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    except OSError as error:
        raise kp.FileError(f"cannot write {path}: {error.strerror}") from None


def _summary(value: Any) -> tuple[str, str]:
    if not isinstance(value, np.ndarray):
        return ("", "") if value is None else (f"{len(value)} elements", "")
    return str([*value.shape]), np.array2string(value.ravel(), 200, 4, threshold=6, edgeitems=3)
