"""A backend as its author meets it: written by the scaffold, and checked by the pytest plugin."""

import sys
import tomllib

import pytest

import kernport as kp
from kernport.scaffold import write_backend
from tests.helpers import install, kernport, run

#: Each is put in the scaffold's kernel, before the line that it names.
FAULTS = {
    "wrong_tail": ("return out", "out[..., out.shape[-1] // 8 * 8 :] = 0", "NMSE"),
    "write_past_the_end": (
        "return out",
        "np.lib.stride_tricks.as_strided(out, (out.size + 1,), (4,))[-1] = 0",
        "wrote outside out",
    ),
    "ignored_stride": (
        "with np.errstate",
        "x = np.lib.stride_tricks.as_strided(x, x.shape, (*x.strides[:-1], 4))",
        "gaps]): called directly",
    ),
    "changed_input": ("return out", "x[...] = 0", "changed its argument"),
}


def pytest_in(folder, *arguments, **options):
    command = sys.executable, "-m", "pytest", "-q", *arguments
    return run(*command, cwd=folder, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, **options)


@pytest.fixture
def project(tmp_path):
    write_backend("my-chip", tmp_path / "my-chip")
    return tmp_path / "my-chip"


def test_the_scaffold_passes_its_own_tests(project, tmp_path):
    points = tomllib.loads((project / "pyproject.toml").read_text())["project"]["entry-points"]
    install(project / "src", "entry", f"from {points['kernport']['my-chip']} import *")
    done = pytest_in(project, "-k", "softmax or leaves", PYTHONPATH=project / "src")
    assert " passed" in done.stdout


def test_the_pytest_plugin_catches_planted_faults(project):
    source = (project / "src/kernport_my_chip/plugin.py").read_text()
    tests = "import pytest\n"
    for name, (before, fault, _) in {"sound": ("return out", "pass", ""), **FAULTS}.items():
        (project / f"{name}.py").write_text(source.replace(before, f"{fault}\n        {before}"))
        tests += f"""
@pytest.mark.conformance_of("softmax")
def test_{name}(conformance):
    from {name} import MyChipBackend
    conformance(MyChipBackend())
"""
    (project / "test_faults.py").write_text(tests)
    report = pytest_in(project, "test_faults.py", "-rfp", check=False, COLUMNS=500).stdout
    assert "PASSED test_faults.py::test_sound" in report
    assert "FAILED test_faults.py::test_sound" not in report
    for name, (*_, symptom) in FAULTS.items():
        failed = f"FAILED test_faults.py::test_{name}["
        assert any(failed in line and symptom in line for line in report.splitlines()), name


@pytest.mark.parametrize("name", ["", "../up", "Mine", "2x", "a b", "x\n", "fallback", "graph"])
def test_a_bad_or_taken_name_writes_nothing(tmp_path, name):
    with pytest.raises(kp.InvalidArgument, match="name"):
        write_backend(name, tmp_path / "new")
    assert not [*tmp_path.iterdir()]


def test_an_existing_folder_is_left_alone(project):
    (project / "README.md").write_text("mine")
    done = kernport("new-backend", "my-chip", cwd=project.parent, check=False)
    assert done.stderr.startswith("kernport: cannot create the folder my-chip")
    assert (project / "README.md").read_text() == "mine"


@pytest.mark.slow
def test_the_scaffold_installs_and_conforms(tmp_path):
    kernport("new-backend", "mine", cwd=tmp_path)
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site"
    run(*pip, tmp_path / "mine")
    found = {"PYTHONPATH": tmp_path / "site"}
    summary = kernport("check", "--backend", "mine", **found).stdout
    assert " 0 failed" in summary
    assert ": 0 passed" not in summary
    assert " passed" in pytest_in(tmp_path / "mine", **found).stdout
