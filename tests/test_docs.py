import re
from pathlib import Path

import pytest

import kernport as kp
from tests.helpers import python
from tools.operations_table import table

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples():
    for page in PAGES:
        for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
            yield pytest.param(code, id=page.name, marks=[pytest.mark.slow] * ("Model" in code))


@pytest.mark.parametrize("code", list(examples()))
def test_each_example_runs(code):
    assert "Traceback" not in python(code).stderr


def test_each_operation_is_listed_and_has_a_docstring():
    page = (ROOT / "docs/operations.md").read_text("utf-8")
    for name in kp.operations.__all__:
        assert re.search(rf"`{name}`|kp\.{name}\(", page), name
        assert getattr(kp, name).__doc__, name


def test_the_table_of_backends_is_current():
    assert table() in (ROOT / "docs/operations.md").read_text("utf-8")
