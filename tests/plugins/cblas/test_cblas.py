import ast
import sys
from pathlib import Path

import numpy as np
import pytest

import kernport as kp
import kernport_cblas
from kernport_cblas.backend import Cblas
from tests.helpers import python, run

ROOT = Path(__file__).parents[3]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openblas", "blis"])
def test_debians_libraries(name):
    folder = ROOT / ".blas" / name
    (file,) = folder.glob(f"lib{name}.so.*")
    code = "from kernport_cblas.backend import Cblas; assert Cblas().available"
    python(code, LD_LIBRARY_PATH=folder)
    # The suite's own settings drop every KERNPORT_ variable, so the library goes by another.
    command = "-m", "pytest", "-q", "-p", "kernport.pytest_plugin"
    tests = Path(__file__).with_name("against_numpy.py")
    run(sys.executable, *command, tests, cwd=ROOT, LD_LIBRARY_PATH=folder, TESTED_CBLAS=file)


@pytest.mark.slow
@pytest.mark.parametrize(
    "place",
    ["lib/libmkl_rt.so.3", "lib/libmkl_rt.so.1", "loader/libmkl_rt.so.4", "loader/libblis-mt.so.5"],
)
def test_any_version_is_found_in_the_environment_or_by_the_loader(tmp_path, place):
    (file := tmp_path / place).parent.mkdir()
    file.symlink_to(ROOT / ".blas/blis/libblis.so.4")
    code = f"""
        import sys
        from kernport_cblas import library
        library._USUAL = [each for each in library._USUAL if "open" not in each]  # the system's
        sys.prefix = {str(tmp_path)!r}
        print(library.find_library(None).file)
    """
    assert python(code, LD_LIBRARY_PATH=tmp_path / "loader").stdout.endswith(f"{file.name}\n")


def test_a_file_that_is_no_cblas_is_the_reason(tmp_path):
    assert "missing.so is not a usable CBLAS" in Cblas(str(tmp_path / "missing.so")).reason
    assert "cblas_" in Cblas(np.random.mtrand.__file__).reason


def test_default_calls_neither_use_it_nor_look_for_a_library():
    code = """
        print(kp.which("gemm", np.ones((2, 2)), np.ones((2, 2))))
        print(*("_found" in vars(each) for each in kp.backends() if each.name == "cblas"))
    """
    assert python(code).stdout == "fallback\nFalse\n"


def test_it_uses_public_names_only():
    for file in Path(kernport_cblas.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "kp":
                assert node.attr in kp.__all__
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "kernport":
                assert node.module == "kernport"
                assert {each.name for each in node.names} <= {*kp.__all__}
