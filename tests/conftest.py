import os
import signal

import pytest
from hypothesis import HealthCheck, settings

import kernport as kp

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_settings(tmp_path_factory):
    """Neither the user's settings nor their kernel cache takes part, here or in a child."""
    folder = tmp_path_factory.mktemp("settings")
    (folder / "config.toml").touch()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("KERNPORT_")]:
            patch.delenv(name)
        patch.setenv("KERNPORT_CONFIG", str(folder / "config.toml"))
        patch.setenv("KERNPORT_CACHE", str(folder / "cache"))
        kp.settings.settings.cache_clear()
        yield


@pytest.fixture
def restore_threads():
    before = kp.get_threads()
    yield
    kp.set_threads(before)


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and so would every process that a test starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
