"""Seeded searches for faults: a few cases by default, and as many as time allows with `--search`.

pytest --search 15 tests/plugins/graph/test_random_programs.py    # 15 minutes in all
pytest --search 1 --seed 4711 -k Resize                           # from a seed that failed
"""

import time
from itertools import count, takewhile

import pytest

MOST_CASES = 1_000_000
MOST_FAULTS = 10

_SHARE = pytest.StashKey[float]()
_CASES = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--search", type=float, metavar="MINUTES", help="run only searches, this long")
    parser.addoption("--seed", type=int, default=0, help="the first seed of each search")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    config.stash[_CASES] = 0
    if config.getoption("search"):
        items[:] = [item for item in items if "search" in item.fixturenames]
        config.stash[_SHARE] = 1 / max(len(items), 1)
        for item in items:
            item.add_marker(pytest.mark.timeout(0))


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("search"):
        terminalreporter.write_line(f"searched {config.stash[_CASES]:,} cases")


@pytest.fixture
def search(request):
    """`search(check, cases)` calls `check(seed)` so many times, or for its share of `--search`."""
    config = request.config

    def seeds(cases):
        first = config.getoption("seed")
        if not (minutes := config.getoption("search")):
            return range(first, first + cases)
        share = config.stash[_SHARE]
        end, last = time.monotonic() + 60 * minutes * share, first + MOST_CASES * share
        return takewhile(lambda seed: seed < last and time.monotonic() < end, count(first))

    def run(check, cases):
        faults = []
        for seed in seeds(cases):
            config.stash[_CASES] += 1
            try:
                check(seed)
            except (Exception, pytest.fail.Exception) as fault:
                fault.add_note(f"with --seed {seed}")
                faults.append(fault)
                if len(faults) == MOST_FAULTS:
                    break
        if faults:
            raise faults[0] if len(faults) == 1 else BaseExceptionGroup("faults", faults)

    return run
