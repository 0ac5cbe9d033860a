"""The conformance suite for a backend's own tests. Load it with `-p kernport.pytest_plugin`."""

from collections.abc import Callable

import pytest

from kernport.backend import Backend
from kernport.conformance import Case, all_cases, check_case
from kernport.routing import find_installed


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "conformance_case" in metafunc.fixturenames:
        cases = list(all_cases())
        for marker in metafunc.definition.iter_markers("conformance_of"):
            if missing := set(marker.args).difference(case.function for case in cases):
                pytest.fail(f"no conformance case calls {', '.join(missing)}", pytrace=False)
            cases = [case for case in cases if case.function in marker.args]
        metafunc.parametrize("conformance_case", cases, ids=str)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "conformance_of(*functions): only these functions' cases")


@pytest.fixture
def conformance(conformance_case: Case) -> Callable[[str | Backend], None]:
    """Checks a backend, given by name or as itself. A test that uses it runs once for each case."""

    def check(wanted: str | Backend) -> None:
        if not (backend := find_installed(wanted)).available:
            pytest.skip(f"{backend.name} is unavailable: {backend.reason}")
        status, detail = check_case(backend, conformance_case)
        if status == "skipped":
            pytest.skip(detail)
        if status == "failed":
            pytest.fail(f"{backend.name}: {conformance_case}: {detail}", pytrace=False)

    return check
