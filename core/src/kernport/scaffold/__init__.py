"""Writes the distribution that a new backend starts from."""

import re
import shutil
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template

from kernport import plugins
from kernport.devices import HOST
from kernport.errors import FileError, InvalidArgument

_NAME = re.compile(r"(?=.{1,64}$)[a-z][a-z0-9]*([-_][a-z0-9]+)*")

#: Where each template goes.
_PLACES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "init.py": "src/$package/__init__.py",
    "plugin.py": "src/$package/plugin.py",
    "py.typed": "src/$package/py.typed",
    "test_conformance.py": "tests/test_conformance.py",
}


def write_backend(name: str, folder: Path) -> None:
    """Create the folder, which must not exist yet."""
    package = f"kernport_{name.replace('-', '_')}"
    _check_name(name, package)
    words = {
        "name": name,
        "package": package,
        "cls": "".join(map(str.capitalize, re.split("[-_]", name))) + "Backend",
        "api": plugins.API_VERSION,
    }
    try:
        folder.mkdir()
    except OSError as error:
        raise FileError(f"cannot create the folder {folder}: {error.strerror}") from error
    try:
        for template, place in _PLACES.items():
            text = (files(__name__) / "templates" / f"{template}.in").read_text("utf-8")
            path = folder / Template(place).substitute(words)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(Template(text).substitute(words), "utf-8")
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise FileError(f"cannot write in {folder}: {error}") from error


def _check_name(name: str, package: str) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidArgument(
            f"{name!r} cannot name a backend: use up to 64 lower-case letters and digits, "
            "starting with a letter, with - or _ between words"
        )
    taken = {HOST.name, *(each.name for each in plugins.backends())}
    taken.update(each.name for each in plugins.entry_points())
    if name in taken or find_spec(package):
        raise InvalidArgument(f"the name {name!r} is taken by something that is installed")
