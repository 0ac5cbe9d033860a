"""The distributions of this checkout, and their sdists and wheels, each built once a session."""

import atexit
import shutil
import sys
import tempfile
import tomllib
from functools import cache
from pathlib import Path

from tests.helpers import run

ROOT = Path(__file__).parents[1]

#: The folder of each distribution but the root's, which has no code.
PROJECTS = [
    file.parent.relative_to(ROOT).as_posix()
    for pattern in ("core", "plugins/*", "plugin-*")
    for file in sorted(ROOT.glob(f"{pattern}/pyproject.toml"))
]


def pyproject(project):
    return tomllib.loads((ROOT / project / "pyproject.toml").read_text("utf-8"))


def name_of(project):
    return pyproject(project)["project"]["name"]


def new_folder():
    folder = Path(tempfile.mkdtemp(prefix="kernport-tests-"))
    atexit.register(shutil.rmtree, folder)
    return folder


@cache
def unpacked_sdist(project):
    folder = new_folder()
    run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", folder, cwd=ROOT / project)
    (sdist,) = folder.iterdir()
    shutil.unpack_archive(sdist, folder, filter="data")
    return folder / sdist.name.removesuffix(".tar.gz")


@cache
def wheel_of(project):
    """Built from the sdist. Without dependencies, so no sibling is sought in an index."""
    folder = new_folder()
    options = ["--no-deps", "--wheel-dir", folder]
    if len(pyproject(project)["build-system"]["requires"]) == 1:
        options.append("--no-build-isolation")  # It needs only hatchling, which is here.
    run(sys.executable, "-m", "pip", "wheel", *options, unpacked_sdist(project))
    (wheel,) = folder.glob("*.whl")
    return wheel
