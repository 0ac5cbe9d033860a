"""Typed access to the settings in a model's files."""

import json
import reprlib
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import kernport as kp


class Settings:
    """Keys and values that nobody has checked yet. A null counts as absent."""

    def __init__(self, path: Path, values: Mapping[str, Any], prefix: str = "") -> None:
        self.path = path
        self._values = {key: value for key, value in values.items() if value is not None}
        self._nulls = values.keys() - self._values.keys()
        self._prefix = prefix
        self._unread = set(self._values)

    @classmethod
    def from_json(cls, path: Path, optional: bool = False) -> Self:
        if not path.is_file():
            if optional:
                return cls(path, {})
            raise kp.FileError(f"{path.parent} has no {path.name}")
        try:
            values = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise kp.FormatError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(values, dict):
            raise kp.FormatError(f"{path} does not hold a JSON object")
        return cls(path, values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.discard(key)
        return self._values.get(key, default)

    def checked(self, key: str, default: Any, kind: str, valid: Callable[[Any], bool]) -> Any:
        value = self.get(key, default)
        if value is None:
            raise kp.FormatError(f"{self.path}: the setting {self._prefix}{key} is missing")
        if not valid(value):
            raise kp.FormatError(f"{self._describe(key, value)} is not {kind}")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        return int(self.checked(key, default, "a positive whole number", _is_size))

    def number(self, key: str, default: float | None = None) -> float:
        if key in self._nulls:  # no tensor's shape would show up a wrong guess
            default = None
        return float(self.checked(key, default, "a positive number", _is_number))

    def count(self, key: str, default: int | None = None) -> int:
        return int(self.checked(key, default, "a whole number", lambda v: v == 0 or _is_size(v)))

    def optional_size(self, key: str) -> int | None:
        """None if the setting is absent or 0."""
        return self.count(key, 0) or None

    def optional_number(self, key: str) -> float | None:
        """None if the setting is absent or 0."""
        return None if self.get(key, 0) == 0 else self.number(key)

    def numbers(self, key: str) -> list[float]:
        def valid(value: Any) -> bool:
            return isinstance(value, list) and all(map(_is_number, value))

        return [*map(float, self.checked(key, None, "a list of positive numbers", valid))]

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.checked(key, default, "true or false", lambda v: isinstance(v, bool)))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self.checked(key, default, "text", lambda v: isinstance(v, str)))

    def list_of(self, key: str, kind: type) -> list[Any]:
        def valid(value: Any) -> bool:
            return isinstance(value, list) and set(map(type, value)) <= {kind}

        return list(self.checked(key, None, f"a list of {kind.__name__}", valid))

    def ids(self, key: str) -> list[int]:
        """A setting that holds a token id, a list of them, or nothing."""
        if type(value := self.get(key)) is int:
            return [value]
        return self.list_of(key, int) if key in self else []

    def token(self, key: str) -> str:
        """A token's text, which transformers saves bare or in an object. Empty if absent."""
        if isinstance(self.get(key), dict):
            return self.section(key).text("content")
        return self.text(key, "")

    def section(self, key: str) -> "Settings":
        """The JSON object at `key`."""
        values = self.checked(key, {}, "an object", lambda v: isinstance(v, dict))
        return Settings(self.path, values, f"{self._prefix}{key}.")

    def under(self, prefix: str) -> "Settings":
        """The settings whose keys start with `prefix`, without it."""
        values = {
            key.removeprefix(prefix): value
            for key, value in self._values.items()
            if key.startswith(prefix)
        }
        return Settings(self.path, values, self._prefix + prefix)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Settings":
        """These settings, and `defaults` for keys that they lack. A null is not replaced."""
        values = {**defaults, **dict.fromkeys(self._nulls), **self._values}
        return Settings(self.path, values, self._prefix)

    def require(self, key: str, *implemented: object) -> None:
        """Refuse the model unless the setting is absent or has one of the `implemented` values."""
        value = self.get(key)
        if value is not None and value not in implemented:
            raise kp.Unsupported(f"{self._describe(key, value)} is not supported")

    def require_if_unread(self, implemented: Mapping[str, Collection[object]]) -> None:
        for key in sorted(self._unread.intersection(implemented)):
            self.require(key, *implemented[key])

    def refuse_unread(self, *harmless: str) -> None:
        for key in sorted(self._unread.difference(harmless)):
            self.require(key)

    def _describe(self, key: str, value: object) -> str:
        return f"{self.path}: {self._prefix}{key} = {reprlib.repr(value)}"


def _is_size(value: object) -> bool:
    return type(value) is int and 0 < value <= sys.maxsize


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value <= sys.float_info.max
