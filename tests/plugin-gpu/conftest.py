import sys

import pytest

if sys.platform != "linux":
    pytest.skip("Triton is published for Linux only", allow_module_level=True)

from kernport_gpu import compiler

from .stand_in import StandIn, build


@pytest.fixture
def stand_in(monkeypatch):
    """Makes stand-in drivers, which note launches and run nothing."""
    monkeypatch.setattr(compiler, "build", build)
    made = []
    yield lambda *card, **options: made.append(StandIn(*card, **options)) or made[-1]
    assert [mistake for each in made for mistake in each.mistakes] == []
