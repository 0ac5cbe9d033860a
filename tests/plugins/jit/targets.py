"""Every set of CPU kernels that this machine can run, and the fallback."""

import pytest

from kernport_jit import compiler
from kernport_x86.plugin import X86
from kernport_x86.tiers import TIERS
from tests.helpers import backend_names


def _targets():
    """Compiling is most of a test's time, so all but the best kernels are left to the slow ones."""
    best, *others = backend_names()
    yield best
    for name in others:
        yield pytest.param(name, marks=[] if name == "fallback" else pytest.mark.slow)
    if (x86 := X86()).available:
        for name, tier in TIERS.items():
            if name != x86.details and all(map(compiler.host_features().get, tier.needs)):
                yield pytest.param(X86(tier), id=name, marks=pytest.mark.slow)


every_target = pytest.mark.parametrize("target", list(_targets()))
