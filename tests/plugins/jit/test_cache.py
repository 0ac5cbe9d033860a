import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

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
