import json
import sys

import pytest

from tests.helpers import install, kernport, python, run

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
        ("import sys; sys.exit('no licence')", "SystemExit: no licence"),
        ("def broken(:", "SyntaxError"),
        ("KERNPORT_API = 0", "written for plugin API 0, and this is 1"),
        (GOOD.replace("@kp.hookimpl", ""), "no function marked"),
        (GOOD.replace("kernport_backends", "kernport_backend"), "did you mean 'kernport_backends'"),
        (GOOD.replace("kernport_backends()", "kernport_backends(x)"), "can not be found"),
        (GOOD.replace('"mine", 100', '"other", "high"'), "priority must be of type int"),
    ],
)
def test_a_broken_plugin_costs_one_warning(tmp_path, source, cause):
    install(install(tmp_path, "good", GOOD), "worse", source)
    done = python("print(kp.which('softmax', np.ones(3))); kp.backends()", PYTHONPATH=tmp_path)
    assert done.stdout == "mine\n"
    assert done.stderr.count("PluginWarning: ") == 1
    assert "'worse'" in done.stderr
    assert cause in done.stderr


def test_a_probe_that_raises_makes_its_backend_unavailable(tmp_path):
    raising = GOOD.replace('200, "there is no such chip"', "200, property(lambda self: 1 / 0)")
    code = "print(kp.which('softmax', np.ones(3)), kp.backends()[0].reason)"
    done = python(code, PYTHONPATH=install(tmp_path, "good", raising), PYTHONWARNINGS="always")
    assert done.stdout == "mine ZeroDivisionError: division by zero\n"
    assert done.stderr.count("PluginWarning: kernport left out the backend 'absent'") == 1


def test_damaged_metadata_hides_no_other_plugin(tmp_path):
    install(install(tmp_path, "good", GOOD), "worse", "")
    (tmp_path / "worse-1.dist-info/entry_points.txt").write_text("[kernport]\nno equals sign\n")
    done = python("print(kp.which('softmax', np.ones(3)))", PYTHONPATH=tmp_path)
    assert (done.stdout, done.stderr.count("PluginWarning: ")) == ("mine\n", 1)


def test_a_plugin_may_call_kernport_while_it_loads(tmp_path):
    install(tmp_path, "good", GOOD + "\n    assert kp.softmax([0.0, 0.0])[0] == 0.5")
    done = python("print(kp.which('softmax', np.ones(3)))", PYTHONPATH=tmp_path)
    assert (done.stdout, done.stderr) == ("mine\n", "")


def test_a_plugin_cannot_replace_a_command(tmp_path):
    install(tmp_path, "worse", GOOD.replace('Command("hello"', 'Command("backends"'))
    done = kernport("backends", PYTHONPATH=tmp_path)
    assert "fallback" in done.stdout
    assert done.stderr.count("PluginWarning: ") == 1


def test_a_disabled_plugin_is_never_imported(tmp_path):
    install(install(tmp_path, "good", GOOD), "worse", "import os; os.abort()")
    code = "print(kp.which('softmax', np.ones(3)))"
    assert python(code, PYTHONPATH=tmp_path, KERNPORT_DISABLE="worse").stdout == "mine\n"


def test_a_pin_beats_the_order_and_yields_to_using_and_to_a_decline(tmp_path):
    picky = GOOD.replace(
        '"mine", 100', '"mine", -1\n        def declines(self, call): return call.shape[1:] or None'
    )
    (file := tmp_path / "config.toml").write_text('pin.softmax = "mine"')
    code = """
        show = lambda *shape: print(kp.which("softmax", np.ones(shape)), end=" ")
        show(3), show(3, 3)
        with kp.using("fallback"):
            show(3)
    """
    found = {"PYTHONPATH": install(tmp_path, "good", picky)}
    assert python(code, **found).stdout.split() == ["fallback"] * 3
    for pin in (
        {"KERNPORT_CONFIG": file},
        {"KERNPORT_PIN": "dot=fallback, softmax=mine", "KERNPORT_BACKENDS": "fallback"},
    ):
        assert python(code, **found, **pin).stdout == "mine fallback fallback "
    lacking = python(code, check=False, KERNPORT_PIN="dot=mine", **found)
    assert "the backend 'mine' has no dot" in lacking.stderr


def test_importing_opens_no_other_distribution(tmp_path):
    for number in range(1000):
        install(tmp_path, f"other{number}", "")
    code = """if True:
        import sys
        sys.addaudithook(lambda event, what: event == "open" and print(what[0]))
        import kernport
    """
    opened = run(sys.executable, "-c", code, PYTHONPATH=tmp_path).stdout
    assert "kernport" in opened
    assert str(tmp_path) not in opened


def test_importing_finds_no_plugin_and_loads_nothing_heavy():
    loaded = set(python("import sys; print(*sys.modules)").stdout.split())
    assert "kernport.dispatch" in loaded
    assert not loaded & {"importlib_metadata", "kernport_jit", "llvmlite", "gguf", "click", "loky"}
