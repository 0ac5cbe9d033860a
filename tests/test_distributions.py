"""What each distribution says of itself, and what its sdist and wheel hold."""

import ast
import sys
import zipfile
from functools import cache
from importlib.metadata import packages_distributions

import pytest
from packaging.metadata import Metadata
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.distributions import PROJECTS, ROOT, name_of, pyproject, unpacked_sdist, wheel_of
from tests.helpers import python

VERSION = pyproject(".")["project"]["version"]


def package_of(project):
    return name_of(project).replace("-", "_")


def requirements(project):
    table = pyproject(project)["project"]
    groups = table["dependencies"], *table.get("optional-dependencies", {}).values()
    return [Requirement(line) for group in groups for line in group]


def imported_packages(project):
    for file in (ROOT / project).glob("src/**/*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


@cache
def providers():
    return {package: names[0] for package, names in packages_distributions().items()}


@pytest.mark.parametrize("project", PROJECTS)
def test_each_declares_exactly_what_it_imports(project):
    packages = set(imported_packages(project)) - sys.stdlib_module_names
    imported = {canonicalize_name(providers().get(package, package)) for package in packages}
    declared = {canonicalize_name(each.name) for each in requirements(project)}
    assert declared == imported - {name_of(project)}


@pytest.mark.parametrize("project", PROJECTS)
def test_each_has_the_version_of_the_rest_and_asks_the_same_of_them(project):
    assert pyproject(project)["project"]["version"] == VERSION
    for each in requirements(project):
        assert each.specifier, f"{each} has no lower bound"
        if each.name.startswith("kernport"):
            assert each.specifier == f"=={VERSION}"


def holds(requirement, system, machine):
    place = {"sys_platform": system, "platform_machine": machine}
    return not requirement.marker or requirement.marker.evaluate(place)


@pytest.mark.parametrize(
    ("system", "machine", "plugins"),
    [
        ("linux", "x86_64", ["x86"]),
        ("linux", "aarch64", ["arm"]),
        ("linux", "ppc64le", []),
        ("darwin", "x86_64", ["x86"]),
        ("darwin", "arm64", ["arm"]),
        ("win32", "AMD64", ["arm", "x86"]),
        ("win32", "ARM64", ["arm", "x86"]),  # An x64 Python on an Arm laptop says this too.
    ],
)
def test_the_root_brings_the_plugin_for_the_machine_by_path(system, machine, plugins):
    metadata = Metadata.from_email((unpacked_sdist(".") / "PKG-INFO").read_bytes())
    brought = {x.name: x.url for x in metadata.requires_dist if holds(x, system, machine)}
    urls = {name_of(project): (ROOT / project).as_uri() for project in PROJECTS}
    parts = "graph", "jit", "llm", "onnx", *plugins
    names = "kernport", *(f"kernport-{part}" for part in parts)
    assert brought == {name: urls[name] for name in names}


@pytest.mark.parametrize(
    ("system", "machine", "published"),
    [
        ("linux", "x86_64", {"llvmlite", "triton"}),
        ("darwin", "x86_64", set()),
        ("darwin", "arm64", {"llvmlite"}),
        ("win32", "AMD64", {"llvmlite"}),
        ("win32", "ARM64", {"llvmlite"}),
    ],
)
def test_no_compiler_is_asked_for_where_it_has_no_wheel(system, machine, published):
    needs = [each for project in PROJECTS for each in requirements(project)]
    needs += map(Requirement, pyproject(".")["dependency-groups"]["test"])
    asked = {each.name for each in needs if holds(each, system, machine)}
    assert asked & {"llvmlite", "triton"} == published


def test_importing_core_loads_no_plugin_and_no_library_that_can_wait():
    code = "import sys; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = {providers().get(package, package) for package in python(code).stdout.split()}
    libraries = {each.name for each in requirements("core")} | set(map(name_of, PROJECTS))
    assert libraries & set(map(canonicalize_name, loaded)) == {"kernport", "numpy"}


@pytest.mark.slow
@pytest.mark.parametrize("project", [".", *PROJECTS])
def test_each_sdist_builds_a_wheel_with_valid_metadata_and_the_licence(project):
    info = zipfile.Path(wheel_of(project), f"{package_of(project)}-{VERSION}.dist-info/")
    for file in info / "METADATA", unpacked_sdist(project) / "PKG-INFO":
        metadata = Metadata.from_email(file.read_bytes(), validate=True)
        assert (metadata.name, str(metadata.version)) == (name_of(project), VERSION)
        assert (metadata.license_expression, metadata.requires_python) == ("MIT", ">=3.11")
        assert metadata.summary
    assert (info / "licenses/LICENSE").read_bytes() == (ROOT / "LICENSE").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("project", PROJECTS)
def test_each_wheel_holds_all_of_its_package_and_no_other(project):
    package, source = package_of(project), ROOT / project / "src"
    files = [file for file in source.rglob("*") if file.is_file() and file.suffix != ".pyc"]
    with zipfile.ZipFile(wheel_of(project)) as wheel:
        held = set(wheel.namelist())
    assert held >= {f"{package}/py.typed", *(file.relative_to(source).as_posix() for file in files)}
    assert {name.partition("/")[0] for name in held} == {package, f"{package}-{VERSION}.dist-info"}
