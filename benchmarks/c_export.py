"""Times exported C programs beside `InferenceSession` on one thread. The goal is 90% of its speed.

python benchmarks/c_export.py [NAME ...]

The program is built as a shared library and loaded here, so that the two can take turns.
"""

import ctypes
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from onnx_zoo import feeds, model_path
from tabulate import tabulate

import kernport as kp
from kernport_onnx import InferenceSession
from kernport_onnx.codegen.model import export_model

SIZES = {"minilm": [(1, 16), (1, 128), (8, 128)], "resnet18": [(1, 0), (8, 0)]}
TURNS, SECONDS_A_TURN = 7, 0.2


def pointers(arrays):
    return (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))


def loaded(folder, inputs, outputs):
    """A function that runs the program in a folder on these arrays."""
    command = ["cc", "-std=c99", "-O2", "-shared", "-fPIC", "-o", "model.so", "model.c"]
    subprocess.run([*command, "kernels.o", "-lm"], cwd=folder, check=True)
    library, error = ctypes.CDLL(str(folder / "model.so")), ctypes.c_char_p()
    library.model_open.restype, library.model_run.restype = ctypes.c_void_p, ctypes.c_char_p
    if not (state := library.model_open(bytes(folder / "weights.bin"), ctypes.byref(error))):
        sys.exit(error.value.decode())
    arguments = ctypes.c_void_p(state), pointers(inputs), pointers(outputs)

    def run():
        if failure := library.model_run(*arguments):
            sys.exit(failure.decode())

    return run


def seconds(function):
    function()
    start, runs = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < SECONDS_A_TURN:
        function()
        runs += 1
    return elapsed / runs


def compare(name, batch, length):
    session, given = InferenceSession(path := model_path(name)), feeds(name, batch, length)
    wanted = session.run(None, given)
    found = [np.empty(each.shape, each.dtype) for each in wanted]
    inputs = [np.ascontiguousarray(given[each.name]) for each in session.get_inputs()]
    dimensions = {
        axis: size
        for each, array in zip(session.get_inputs(), inputs, strict=True)
        for axis, size in zip(each.shape, array.shape, strict=True)
        if isinstance(axis, str)
    }
    with TemporaryDirectory() as folder:
        export_model(path, Path(folder), dimensions=dimensions)
        program = loaded(Path(folder), inputs, found)
    turns = [(seconds(lambda: session.run(None, given)), seconds(program)) for _ in range(TURNS)]
    in_python, in_c = map(median, zip(*turns, strict=True))
    error = np.square(found[0] - wanted[0]).sum() / np.square(wanted[0]).sum()
    return name, inputs[0].shape, in_python * 1e3, in_c * 1e3, in_python / in_c, error


if __name__ == "__main__":
    kp.set_threads(1)
    names = sys.argv[1:] or SIZES
    rows = [compare(name, *size) for name in names for size in SIZES.get(name, [(1, 128)])]
    headers = "model", "input", "InferenceSession ms", "C ms", "share of its speed", "NMSE"
    print(tabulate(rows, headers, "pipe", floatfmt=("", "", ".2f", ".2f", ".0%", ".0e")))
