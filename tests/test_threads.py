import sys
from pathlib import Path

import pytest

from tests.helpers import python, run


def test_threads_that_all_make_the_first_call_share_one_of_everything():
    code = """
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor

        def first_call(index):
            gate.wait()
            if index == 0:
                kp.set_threads(3)
            return kp.settings.settings(), *kp.backends(), kp.softmax(np.ones((512, 512), "f"))

        gate = threading.Barrier(8)
        sys.setswitchinterval(1e-4)
        with ThreadPoolExecutor(8) as pool:
            found = [*pool.map(first_call, range(8))]
        print(len({(*map(id, each[:-1]), each[-1].tobytes()) for each in found}), kp.get_threads())
    """
    done = python(code)
    assert (done.stdout, done.stderr) == ("1 3\n", "")


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--new-shapes"]], ids=["same shapes", "new shapes"])
def test_eight_threads_give_the_results_of_one_with_flat_memory(options):
    command = sys.executable, "-m", "tests.stress", "--seconds", 20, *options
    lines = run(*command, cwd=Path(__file__).parents[1]).stdout.splitlines()
    report = dict(line.split(": ") for line in lines)
    assert report["wrong"] == "[]"
    # The first half is for caches and arenas to fill. The rest swings with the shapes in them.
    for measure in "resident MiB", "Python objects":
        readings = [*map(int, report[measure].split())]
        assert min(readings[-2:]) < 1.1 * max(readings[:4]), report
