import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernport.settings import settings
from kernport_jit import cache
from tests.helpers import python

CALL = """
        import sys
        print(kp.softmax(np.zeros(4, "f"))[0], "kernport_jit.lowering" in sys.modules)
"""
COMPILED, REUSED = "0.25 True\n", "0.25 False\n"


def test_a_second_process_compiles_nothing(tmp_path):
    assert [python(CALL, KERNPORT_CACHE=tmp_path).stdout for _ in range(2)] == [COMPILED, REUSED]


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[:-100],
        lambda own, other: own[:200] + bytes(50) + own[250:],
        lambda own, other: other,
    ],
    ids=["empty", "cut", "overwritten", "another kernel's"],
)
def test_a_damaged_entry_is_rebuilt(tmp_path, damage):
    python(CALL, KERNPORT_CACHE=tmp_path)
    files = sorted(tmp_path.iterdir())
    contents = [file.read_bytes() for file in files]
    for index, file in enumerate(files):
        file.write_bytes(damage(contents[index], contents[index - 1]))
    assert python(CALL, KERNPORT_CACHE=tmp_path).stdout == COMPILED
    assert [file.read_bytes() for file in files] == contents


def test_an_unwritable_cache_costs_only_time(tmp_path):
    (blocker := tmp_path / "file").touch()
    assert python(CALL, KERNPORT_CACHE=blocker / "cache").stdout == COMPILED
    unset = dict.fromkeys(["KERNPORT_CACHE", "KERNPORT_CONFIG", "XDG_CACHE_HOME"])
    assert python(CALL, HOME=blocker, **unset).stdout.startswith("0.25")


@pytest.mark.skipif(sys.platform == "win32", reason="there is no password database")
def test_a_user_with_no_home_runs_and_leaves_the_working_folder_alone(tmp_path):
    nobody = "\n        import pwd; pwd.getpwuid = {}.__getitem__"
    names = "HOME", "KERNPORT_CACHE", "KERNPORT_CONFIG", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"
    assert python(nobody + CALL, cwd=tmp_path, **dict.fromkeys(names)).stdout == COMPILED
    assert list(tmp_path.iterdir()) == []


def test_eight_cold_processes_at_once(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(lambda _: python(CALL, KERNPORT_CACHE=tmp_path), range(8)))
    assert {each.stdout for each in runs} <= {COMPILED, REUSED}
    assert {file.suffix for file in tmp_path.iterdir()} == {".kernel"}
    assert python(CALL, KERNPORT_CACHE=tmp_path).stdout == REUSED


def test_an_edit_to_a_kernel_s_helper_is_noticed(tmp_path):
    (package := tmp_path / "mine").mkdir()
    (package / "__init__.py").write_text(
        "from kernport_jit import Kernel\nfrom mine.helper import NUMBER\n"
        "@Kernel\ndef fill(task, out): out.data[task] = NUMBER"
    )
    code = """
        from mine import fill
        batch = kp.routing.find_backend("portable").recording()
        batch.launch(fill, 1, 1, out := np.zeros(1, int))
        batch.replay()
        print(*out)
    """
    for number in 1, 22:
        (package / "helper.py").write_text(f"NUMBER = {number}")
        assert python(code, cwd=tmp_path, KERNPORT_CACHE=tmp_path).stdout == f"{number}\n"


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on where Linux puts a new mapping")
def test_a_kernel_loads_when_the_free_pages_lie_gigabytes_apart():
    code = """
        import mmap

        def reserve(size):
            return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ), "u1")

        kept, x = [], kp.exp(np.ones(5, np.float32))
        for holes, function in enumerate([kp.sin, kp.cos, kp.tanh], 1):
            near, gap = [reserve(mmap.PAGESIZE) for _ in range(holes)], reserve(8 << 30)
            kept.append(gap)
            for size in 1 << 20, mmap.PAGESIZE:
                while (filler := reserve(size)).ctypes.data > gap.ctypes.data:
                    kept.append(filler)
            del near, filler
            x = function(x)
        print(np.allclose(x, np.tanh(np.cos(np.sin(np.e)))))
    """
    assert python(code).stdout == "True\n"


@pytest.fixture
def use(tmp_path, monkeypatch):
    """Asks a cache with room for 64 entries for one, and tells whether it had to be built."""
    monkeypatch.setattr(settings(), "cache", tmp_path)
    monkeypatch.setattr(cache, "MAX_BYTES", 64 * 4096)

    def use(name):
        built = []
        assert cache.cached(str(name), [], lambda: built.append(name) or b"code") == b"code"
        for file in tmp_path.glob("*.kernel"):  # An hour goes by, as a coarse clock would not show.
            then = file.stat().st_mtime - 3600
            os.utime(file, (then, then))
        return bool(built)

    return use


def test_a_full_cache_loses_what_was_used_least_recently(tmp_path, use):
    assert use("favourite")
    for number in range(100):
        assert use(number)
        assert not use("favourite")
    assert len(list(tmp_path.iterdir())) == 64
    assert [use(number) for number in (99, 37, 36)] == [False, False, True]


def test_trimming_takes_a_dead_writer_s_file_and_nobody_else_s(tmp_path, use):
    key = "0" * 64
    others = "notes.txt", "mine.kernel", f"{key}.kernel.old", f"a{key}.kernel", "tmp1.partial"
    for name in *others, f"{key}.kernelab_12.partial":
        (tmp_path / name).write_bytes(bytes(1 << 20))
        os.utime(tmp_path / name, (0, 0))
    (tmp_path / f"{key}.kernel").mkdir()
    before = set(tmp_path.iterdir())
    use("anything")
    assert [each.name for each in before if not each.exists()] == [f"{key}.kernelab_12.partial"]


def test_processes_that_trim_one_folder_at_once_get_their_own_code(tmp_path):
    code = """
        from kernport_jit import cache
        cache.MAX_BYTES = 16 * 4096
        for name in np.random.default_rng({}).integers(40, size=300).astype(str).tolist():
            assert cache.cached(name, [], lambda: name.encode() * 1000) == name.encode() * 1000
    """
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda seed: python(code.format(seed), KERNPORT_CACHE=tmp_path), range(3)))
    assert len(list(tmp_path.iterdir())) <= 16 + 3
