import json
from textwrap import dedent

import pytest

from tests.helpers import kernport, python

GOOD = """
    import click, kernport as kp

    class Mine(kp.Backend):
        name, priority = "mine", 100
        def softmax(self, x, axis=-1, out=None):
            return x * 0

    class Absent(kp.Backend):
        name, priority, reason = "absent", 200, "there is no such chip"
        def softmax(self, x, axis=-1, out=None): ...

    @kp.hookimpl
    def kernport_backends():
        return [Mine(), Absent()]

    @kp.hookimpl
    def kernport_commands():
        return [click.Command("hello", callback=lambda: print("hello"))]
"""


def install(folder, name, source):
    (folder / f"{name}.py").write_text(dedent(source))
    (info := folder / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[kernport]\n{name} = {name}\n")
    return folder


def test_the_highest_available_priority_wins_operation_by_operation(tmp_path):
    code = "x = np.ones(3); print(kp.which('softmax', x), kp.which('dot', x, x))"
    assert python(code, PYTHONPATH=install(tmp_path, "good", GOOD)).stdout == "mine fallback\n"


def test_commands_show_and_check_a_plugin(tmp_path):
    found = {"PYTHONPATH": install(tmp_path, "good", GOOD)}
    assert "there is no such chip" in kernport("backends", **found).stdout
    listed = json.loads(kernport("backends", "--json", **found).stdout)
    assert [(each["name"], each["available"]) for each in (*listed[:2], listed[-1])] == [
        ("absent", False),
        ("mine", True),
        ("fallback", True),
    ]
    assert kernport("hello", **found).stdout == "hello\n"
    assert " 0 failed, 0 skipped" in kernport("check", "--backend", "fallback").stdout
    checked = kernport("check", "--backend", "mine", check=False, **found)
    assert checked.returncode == 1
    assert "mine: softmax(float32[2x7]): failed" in checked.stdout
    refused = kernport("check", "--backend", "absent", check=False, **found)
    assert refused.returncode == 1
    assert (
        refused.stderr == "kernport: the backend 'absent' is unavailable: there is no such chip\n"
    )


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ImportError('no driver')", "no driver"),
        (GOOD.replace("axis=-1", "dim=-1"), "must have the signature"),
        (GOOD.replace("[Mine(), Absent()]", "[Mine]"), "not an instance"),
        (GOOD.replace("[Mine(), Absent()]", "1 / 0"), "ZeroDivisionError"),
        (GOOD, "already named 'mine'"),
    ],
)
def test_a_broken_plugin_costs_one_warning(tmp_path, source, cause):
    install(install(tmp_path, "good", GOOD), "worse", source)
    done = python("print(kp.which('softmax', np.ones(3))); kp.backends()", PYTHONPATH=tmp_path)
    assert done.stdout == "mine\n"
    (warning,) = [line for line in done.stderr.splitlines() if "PluginWarning: " in line]
    assert "'worse'" in warning
    assert cause in warning


def test_importing_finds_no_plugin_and_loads_nothing_heavy():
    loaded = set(python("import sys; print(*sys.modules)").stdout.split())
    assert "kernport.dispatch" in loaded
    assert not loaded & {"importlib_metadata", "kernport_jit", "llvmlite", "gguf", "click", "loky"}
