"""Builds and runs exported programs."""

import shutil
import sys

import numpy as np
import pytest

import kernport as kp
from kernport.export import exporter_for
from kernport_graph import jit
from kernport_onnx.codegen import folder as folders
from kernport_onnx.codegen.program import program_files
from tests.helpers import normal, run

STRICT = "-std=c99 -pedantic -O1 -Wall -Wextra -Werror"


def export_function(folder, function, *arrays, target="host", **options):
    """The function returns a tuple."""
    executable = jit(function).compile(*arrays)
    names = [
        [f"{letter}{at}" for at in range(len(tensors))]
        for letter, tensors in (("x", executable.inputs), ("y", executable.outputs))
    ]
    folders.write(folder, program_files(executable, *names, exporter_for(target), **options))


def require_compiler():
    """Linux must have one, so that these tests are never skipped there unnoticed."""
    if sys.platform == "win32" or (sys.platform != "linux" and not shutil.which("cc")):
        pytest.skip("needs a Unix with make and cc")


def build(folder, platform=None):
    """With this machine's compiler, or as a static program for another platform."""
    require_compiler()
    cross = [f"CC={sys.executable} -m ziglang cc -target {platform}"] if platform else []
    run("make", "-B", "-C", folder, f"CFLAGS={STRICT}", *cross)


def run_main(folder, inputs, outputs=0, emulator=(), **options):
    files = [f"input{at}" for at in range(len(inputs))]
    for file, array in zip(files, inputs, strict=True):
        np.asarray(array).tofile(folder / file)
    files += [f"output{at}" for at in range(outputs)]
    return run(*emulator, "./main", "weights.bin", *files, cwd=folder, **options)


def results(folder, inputs, like, **options):
    """The program's outputs, in the shapes and dtypes of these arrays."""
    run_main(folder, inputs, len(like), **options)
    return [
        np.fromfile(folder / f"output{at}", x.dtype).reshape(x.shape) for at, x in enumerate(like)
    ]


def sampler():
    """A function and its arguments. It has packed weights, tables of offsets and temporaries."""
    table, still = normal(50, 64), normal(1, 6, 6, 16)
    q, k, v = (kp.quantize(normal(64, 64, seed=seed) / 8, "f32") for seed in range(3))
    narrow, filters = kp.quantize(normal(40, 64), "q4_0"), kp.quantize(normal(24, 144), "f32")

    def function(tokens, image):
        x = kp.gather_rows(table, tokens)
        heads = (each.reshape(1, -1, 2, 32).swapaxes(1, 2) for each in kp.shared_linear(x, q, k, v))
        by_winograd = kp.conv2d_nhwc(image, filters, 3, padding=1)
        # Its kernel reads further into the constant than the view that it is given.
        direct = kp.conv2d_nhwc(still, filters, 3, residual=by_winograd[:, :4, :4])
        return kp.attention(*heads), kp.linear(x, narrow), by_winograd, direct.T

    return function, (np.arange(20) * 2, normal(1, 13, 14, 16))
