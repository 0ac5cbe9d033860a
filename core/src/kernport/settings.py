"""Settings: from arguments, then the environment, then one TOML file.

The file is never sought in the working folder, because settings choose which code runs.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from kernport.arguments import as_integer
from kernport.errors import InvalidArgument, SettingError, unknown
from kernport.once import once

if TYPE_CHECKING:
    from pathlib import Path  # Slow to import, for something that can wait.

FILE = "config.toml"
MAX_THREADS = 1024


@dataclass
class Settings:
    """None leaves the choice to kernport."""

    backends: tuple[str, ...] | None = None
    disable: tuple[str, ...] = ()
    pin: Mapping[str, str] = field(default_factory=dict)
    threads: int | None = None
    cache: "Path | None" = None
    max_isa: str | None = None


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("text")
    return value.strip()


def _names(value: Any) -> tuple[str, ...]:
    names = value if isinstance(value, list) else _text(value).split(",")
    return tuple(filter(None, map(_text, names)))


def _pins(value: Any) -> dict[str, str]:
    pairs = value.items() if isinstance(value, dict) else [x.split("=") for x in _names(value)]
    if any(len(pair) != 2 or not isinstance(pair[1], str) for pair in pairs):
        raise ValueError("pairs of the form operation=backend")
    return {operation.strip(): backend.strip() for operation, backend in pairs}


def _threads(value: Any) -> int:
    if not (str(value).strip().isdecimal() and 1 <= int(value) <= MAX_THREADS):
        raise ValueError(f"a whole number from 1 to {MAX_THREADS}")
    return int(value)


def _folder(value: Any) -> "Path":
    from pathlib import Path

    return Path(os.path.expanduser(_text(value))).absolute()  # noqa: PTH111  Survives no HOME.


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "backends": _names,
    "disable": _names,
    "pin": _pins,
    "threads": _threads,
    "cache": _folder,
    "max_isa": _text,
}


@once
def settings() -> Settings:
    """The settings of this process, read on first use."""
    _check_variables()
    found = _read_file()
    for key in _PARSERS:
        variable = f"KERNPORT_{key.upper()}"
        if value := os.environ.get(variable, "").strip():
            found[key] = variable, value
    parsed = {}
    for key, (origin, value) in found.items():
        try:
            parsed[key] = _PARSERS[key](value)
        except ValueError as wanted:
            raise SettingError(f"{origin} must be {wanted}, not {value!r}") from None
    return Settings(**parsed)


def _check_variables() -> None:
    """Only a near miss is an error: plugins and container platforms use the prefix too."""
    known = [key.upper() for key in (*_PARSERS, "config")]
    for variable in os.environ:
        if (key := variable.removeprefix("KERNPORT_")) != variable and key not in known:
            from difflib import get_close_matches

            for guess in get_close_matches(key.upper(), known, n=1, cutoff=0.7):
                raise SettingError(f"unknown setting {variable}; did you mean KERNPORT_{guess}?")


def _read_file() -> dict[str, tuple[str, Any]]:
    """Each value in the settings file, with a description of where it stands."""
    from pathlib import Path

    if named := os.environ.get("KERNPORT_CONFIG"):
        path = Path(named)
    elif not (folder := user_folder("config")) or not os.access(path := folder / FILE, os.F_OK):
        return {}
    import tomli

    try:
        table = tomli.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingError(f"cannot read the settings in {path}: {error}") from error
    for key in table.keys() - _PARSERS.keys():
        raise SettingError(f"{path}: {unknown('setting', key, _PARSERS)}")
    return {key: (f"{key} in {path}", value) for key, value in table.items()}


def user_folder(kind: Literal["config", "cache"]) -> "Path | None":
    """kernport's folder of that kind. A user with no home has none."""
    import platformdirs

    try:
        folder: Path = getattr(platformdirs, f"user_{kind}_path")("kernport", appauthor=False)
    except RuntimeError:
        return None
    return folder if folder.is_absolute() else None


def get_threads() -> int:
    """How many threads a kernel may use. By default, as many as affinity and CPU quota allow."""
    return settings().threads or _usable_cores()


def set_threads(count: int) -> None:
    """Set how many threads a kernel may use, in the whole process."""
    if not 1 <= (count := as_integer("the number of threads", count)) <= MAX_THREADS:
        raise InvalidArgument(f"the number of threads must be 1 to {MAX_THREADS}, not {count}")
    settings().threads = count


@once
def _usable_cores() -> int:
    import loky

    return min(int(loky.cpu_count()), MAX_THREADS)
