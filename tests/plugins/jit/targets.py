"""Every set of CPU kernels that this machine can run, and the fallback."""

import numpy as np
import pytest

import kernport as kp
from kernport.conformance import reference
from kernport_jit import Isa, Tile, compiler
from kernport_jit.backend import Portable
from kernport_jit.kernels.packing import FloatPacking
from kernport_x86.plugin import X86
from kernport_x86.tiers import TIERS
from tests.helpers import assert_close, backend_names


class WidePanels(Isa):
    def float_packing(self, element):
        return FloatPacking(element, 2 * self.lanes, self.float_tile)


def _targets():
    """Compiling is most of a test's time, so all but the best kernels are left to the slow ones."""
    best, *others = backend_names()
    yield best
    for name in others:
        yield pytest.param(name, marks=[] if name == "fallback" else pytest.mark.slow)
    if (portable := Portable()).available:  # The shapes of processors that this one is not.
        for kind, lanes, tile in (WidePanels, 4, Tile(4, 2)), (Isa, 16, Tile(8, 3)):
            shape = {"lanes": lanes, "float_tile": tile, "attention_tile": tile}
            isa = kind(**vars(portable.detect()) | shape)
            yield pytest.param(Portable(isa), id=f"{lanes} lanes", marks=pytest.mark.slow)
    if (x86 := X86()).available:
        for name, tier in TIERS.items():
            if name != x86.details and all(map(compiler.host_features().get, tier.needs)):
                yield pytest.param(X86(tier), id=name, marks=pytest.mark.slow)


def in_float64(name, *arguments, **options):
    """What the conformance suite's reference makes of a call."""

    def exact(x):
        x = kp.dequantize(x) if isinstance(x, kp.Weights) else x
        return x.astype(float) if isinstance(x, np.ndarray) and x.dtype.kind != "i" else x

    with np.errstate(all="ignore"):
        return np.asarray(getattr(reference, name)(*map(exact, arguments), **options))


def check(name, *arguments, tolerance=1e-10, **options):
    wanted = in_float64(name, *arguments, **options)
    assert_close(getattr(kp, name)(*arguments, **options), wanted, tolerance)


every_target = pytest.mark.parametrize("target", list(_targets()))
