"""Runs the stand-in driver's launches in Triton's interpreter. TRITON_INTERPRET must be set.

    TRITON_INTERPRET=1 python -m tests.plugin-gpu.interpreter SCRIPT_OR_MODULE [ARGUMENT...]

runs a program in which the backend "gpu" is the real one, on that driver.
"""

import runpy
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

import kernport as kp
from kernport_gpu import compiler, memory

from .stand_in import StandIn, build

builder = interpreter.interpreter_builder
_plain_cast, _plain_dot = builder.cast_impl, builder.create_dot
_plain_load, _plain_store = builder.create_masked_load, builder.create_masked_store
_running = None


def _widened(x):
    if x.dtype.scalar != tl.bfloat16:
        return x
    return interpreter.TensorHandle(x.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)


def _cast(x, type):
    """The interpreter truncates to bfloat16, where hardware rounds."""
    if type.scalar != tl.bfloat16:
        return _plain_cast(_widened(x), type)
    return interpreter.TensorHandle(x.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)


def _dot(a, b, *rest):
    """The interpreter multiplies the bits of bfloat16 as integers."""
    return _plain_dot(_widened(a), _widened(b), *rest)


def _checked(places, mask):
    """What a GPU would punish: an address outside every allocation, or a misaligned one."""
    # The interpreter broadcasts a comparison of scalars in the type of its operands.
    mask = interpreter.TensorHandle(mask.data.astype(bool), tl.int1)
    if (touched := places.data[mask.data]).size:
        size = max(1, places.get_element_ty().primitive_bitwidth // 8)
        assert _running.holds(int(touched.min()), int(touched.max()) + size), "outside allocations"
        assert not (touched % size).any(), "misaligned"
    return mask


def _load(places, mask, *rest):
    return _plain_load(places, _checked(places, mask), *rest)


def _store(places, values, mask, *rest):
    return _plain_store(places, values, _checked(places, mask), *rest)


def _argument(parameters, values):
    if not isinstance(parameters, compiler.Parameter):
        parts = [_argument(part, values) for part in parameters]
        return compiler.like(parameters, parts)
    if parameters.type == "constexpr":
        return parameters.value
    type = tl.str_to_ty(parameters.type, None)
    data = np.array([next(values)], interpreter._get_np_dtype(type))
    return tl.tensor(interpreter.TensorHandle(data, type), type)


def execute(stand_in, variant, programs, values):
    global _running
    _running, function = stand_in, variant.kernel.rewrite()
    arguments = _argument(variant.parameters, iter(values))
    builder.set_grid_dim(programs, 1, 1)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        for program in range(programs):
            builder.set_grid_idx(program, 0, 0)
            function(*arguments)


def install(card="sm_90"):
    """Put the installed backend "gpu" on a stand-in, and return that."""
    builder.cast_impl, builder.create_dot = _cast, _dot
    builder.create_masked_load, builder.create_masked_store = _load, _store
    builder.options = replace(builder.options, sanitize_overflow=False)
    # The interpreter would patch the language again at every call, which is most of its time.
    for function in tl.sum.fn, execute:
        interpreter._patch_lang(function)
    interpreter._patch_lang = lambda _: None
    compiler.build = build
    memory.size_class = lambda nbytes: max(nbytes, 1)  # So that no slack hides a stray access.

    stand_in = StandIn(card, execute=execute)
    (gpu,) = (each for each in kp.backends() if each.name == "gpu")
    gpu.__init__([stand_in.vendor])
    return stand_in


if __name__ == "__main__":
    install()
    del sys.argv[0]
    if sys.argv[0].endswith(".py"):
        sys.path.insert(0, str(Path(sys.argv[0]).parent))
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        runpy.run_module(sys.argv[0], run_name="__main__")
