import pytest

from kernport_llm import Model
from tests.plugins.llm.tiny import Tiny


@pytest.fixture(params=["folder", "gguf"])
def write(request, tmp_path):
    """Writes a `Tiny` in each kind of file, and returns its path."""
    if request.param == "gguf":
        return lambda tiny: tiny.write_gguf(tmp_path / "tiny.gguf")
    return lambda tiny: tiny.write_folder(tmp_path / "tiny")


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    return Tiny().write_gguf(tmp_path_factory.mktemp("model") / "tiny.gguf")


@pytest.fixture
def model(tiny_gguf):
    return Model.load(tiny_gguf)
