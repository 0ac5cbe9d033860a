"""From a model's file to a folder with its C program."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

import kernport as kp
from kernport.errors import unknown
from kernport.export import HOST_TARGET, exporter_for
from kernport_onnx.codegen import folder as folders
from kernport_onnx.codegen.program import FILES, program_files
from kernport_onnx.files import Source
from kernport_onnx.importer import import_model
from kernport_onnx.signature import NodeArg

MAX_ELEMENTS = 1 << 40


def export_model(
    source: Source,
    folder: Path,
    target: str = HOST_TARGET,
    dimensions: Mapping[str, int] | None = None,
    name: str = "model",
) -> list[str]:
    """Returns the names of the edited examples that were in the folder, and were kept."""
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
        raise kp.InvalidArgument(
            f"the name {name!r} must be a letter and then letters, digits or underscores"
        )
    folders.edited_examples(folder, FILES)  # To refuse now, and not after compiling.
    exporter, model = exporter_for(target), import_model(source)
    for kind, tensors in ("input", model.inputs), ("output", model.outputs):
        for each in tensors:
            if not each.is_numeric:
                raise kp.Unsupported(
                    f"the {kind} {each.name!r} cannot be exported: its type is {each.type}"
                )
    shapes = _shapes(model.inputs, dimensions or {})
    inputs, outputs = ([each.name for each in side] for side in (model.inputs, model.outputs))
    try:
        examples = map(np.zeros, shapes, (each.dtype for each in model.inputs))
        contents = program_files(model.function.compile(*examples), inputs, outputs, exporter, name)
    except MemoryError:
        raise kp.Unsupported(f"there is not enough memory for inputs of shapes {shapes}") from None
    return folders.write(folder, contents)


def _shapes(inputs: Sequence[NodeArg], sizes: Mapping[str, int]) -> list[list[int]]:
    """An axis with neither size nor name goes by its input's name and its place, as in "x.0"."""
    shapes = [
        [f"{each.name}.{axis}" if size is None else size for axis, size in enumerate(each.shape)]
        for each in inputs
    ]
    names = {size: None for shape in shapes for size in shape if isinstance(size, str)}
    for name in sizes.keys() - names:
        fixed = f"the model's inputs have fixed shapes, with no dimension {name!r}"
        raise kp.InvalidArgument(unknown("dimension", name, names) if names else fixed)
    return [_fixed(each, shape, sizes) for each, shape in zip(inputs, shapes, strict=True)]


def _fixed(tensor: NodeArg, shape: list[int | str], sizes: Mapping[str, int]) -> list[int]:
    subject = f"the input {tensor.name!r}"
    if not tensor.has_rank:
        raise kp.Unsupported(f"{subject} cannot be exported: the model gives it no rank")
    if missing := [x for x in dict.fromkeys(shape) if isinstance(x, str) and x not in sizes]:
        options = " ".join(f"--dim {name}=N" for name in missing)
        raise kp.InvalidArgument(f"{subject} has shape {shape}; give {options}")
    fixed = [sizes[size] if isinstance(size, str) else size for size in shape]
    if math.prod(filter(None, fixed)) > MAX_ELEMENTS:
        raise kp.Unsupported(f"{subject} has shape {fixed}, which is over 2**40 elements")
    return fixed
