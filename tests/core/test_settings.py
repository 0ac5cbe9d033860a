import sys

import pytest

from tests.helpers import kernport, python

SHOW = "print(kp.get_threads(), kp.which('softmax', np.ones(3, 'f')))"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_arguments_beat_the_environment_which_beats_the_file(tmp_path, encoding):
    (file := tmp_path / "config.toml").write_text(
        'threads = 5\nbackends = ["fallback"]\n', encoding, newline="\r\n"
    )
    assert python(SHOW, KERNPORT_CONFIG=file).stdout == "5 fallback\n"
    both = python(f"{SHOW}; kp.set_threads(7); {SHOW}", KERNPORT_CONFIG=file, KERNPORT_THREADS=6)
    assert both.stdout == "6 fallback\n7 fallback\n"


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CONFIG_HOME is Linux's")
def test_the_file_comes_from_the_config_folder_and_never_the_working_one(tmp_path):
    (tmp_path / "kernport").mkdir()
    (tmp_path / "kernport/config.toml").write_text("threads = 777")
    code = "print(kp.get_threads() == 777)"
    assert python(code, KERNPORT_CONFIG=None, XDG_CONFIG_HOME=tmp_path).stdout == "True\n"
    (tmp_path / "kernport").rename(tmp_path / "elsewhere")
    (tmp_path / "deep/kernport").mkdir(parents=True)
    (tmp_path / "elsewhere/config.toml").rename(tmp_path / "deep/kernport/config.toml")
    relative = python(code, cwd=tmp_path, KERNPORT_CONFIG=None, XDG_CONFIG_HOME="deep")
    assert relative.stdout == "False\n"


@pytest.mark.parametrize(
    ("text", "variables", "cause"),
    [
        ("thread = 2", {}, "did you mean 'threads'"),
        ("threads = true", {}, "threads in"),
        ("threads =", {}, "cannot read the settings"),
        ("", {"KERNPORT_THREADS": "many"}, "KERNPORT_THREADS must be a whole number"),
        ("", {"KERNPORT_THREAD": "2"}, "did you mean KERNPORT_THREADS?"),
        ("disable = ['jitt']", {}, "unknown plugin 'jitt'; did you mean 'jit'"),
        ("pin.gemm = 'falback'", {}, "did you mean 'fallback'"),
        ("", {"KERNPORT_PIN": "gemm"}, "operation=backend"),
        ("", {"KERNPORT_CONFIG": "missing.toml"}, "missing.toml"),
    ],
)
def test_a_bad_setting_is_one_line(tmp_path, text, variables, cause):
    (file := tmp_path / "config.toml").write_text(text)
    done = kernport("backends", check=False, **{"KERNPORT_CONFIG": file, **variables})
    assert done.returncode == 1
    assert cause in done.stderr
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("KERNPORT_BACKENDS", "falback", "unknown backend 'falback'; did you mean 'fallback'"),
        ("KERNPORT_PIN", "sofmax=fallback", "unknown operation 'sofmax'; did you mean 'softmax'"),
        ("KERNPORT_PIN", "silu=fallback", "silu runs as one of these operations: copy, elementw"),
    ],
)
def test_a_misspelt_name_is_an_error(variable, value, cause):
    assert f"({variable}): {cause}" in python(SHOW, check=False, **{variable: value}).stderr


def test_variables_that_a_container_platform_sets_are_no_error():
    assert python(SHOW, KERNPORT_PORT="1", KERNPORT_SERVICE_HOST="x").stderr == ""


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
def test_a_cgroup_quota_limits_the_threads():
    code = """
        import builtins, io, os, loky
        quota, real_open, real_exists = "/sys/fs/cgroup/cpu.max", open, os.path.exists
        os.cpu_count, os.sched_getaffinity = lambda: 64, lambda _: set(range(64))
        os.path.exists = lambda path: path == quota or real_exists(path)
        builtins.open = lambda path, *rest, **more: (
            io.StringIO("300000 100000") if path == quota else real_open(path, *rest, **more)
        )
        print(kp.get_threads())
    """
    assert python(code).stdout == "3\n"
