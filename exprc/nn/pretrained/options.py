"""This module reads the options in one of a checkpoint's JSON files, and refuses a bad one by its name."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exprc.errors import ArgumentError, ExprcError


@dataclass(frozen=True)
class JsonOptions:
    """JsonOptions has the values of one file. Its readers return an option after checking its type and range."""

    path: Path
    values: dict[str, Any]
    overridden: frozenset[str] = frozenset()  # the names whose values come from the caller, and not from the file

    def overriding(self, given: Mapping[str, Any], known: Collection[str]) -> JsonOptions:
        """Return these options with the caller's values in place of the file's, as the file would spell them."""
        values = dict(self.values)
        for name, value in given.items():
            if name not in known:
                raise ArgumentError("bad-option", f"there is no setting {name!r}. There are {', '.join(known)}.")
            try:
                values[name] = json.loads(json.dumps(value, default=_plain))
            except (TypeError, ValueError):
                raise ArgumentError(
                    "bad-option", f"{name} must be made of numbers, text and lists, and is {value!r}."
                ) from None
        return JsonOptions(self.path, values, self.overridden.union(given))

    def is_set(self, name: str) -> bool:
        return self.values.get(name) is not None

    def count(self, name: str, default: int | None, alias: str = "", least: int = 1) -> int:
        """Return a whole number from `least` up, which the file may call `alias`. With no default it is required."""
        name = alias if alias in self.values else name
        value: Any = self.values.get(name, default)
        if not (is_whole(value) and value >= least):
            raise self.invalid(name, value, f"a whole number from {least} up")
        return int(value)

    def optional_count(self, name: str, least: int = 1) -> int | None:
        return self.count(name, None, least=least) if self.is_set(name) else None

    def positive(self, name: str, default: float | None = None) -> float:
        value: Any = self.values.get(name, default)
        if type(value) not in (int, float) or not 1e-38 < value < 1e38:
            raise self.invalid(name, value, "a number above 0")
        return float(value)

    def number(self, name: str, default: float) -> float:
        value = self.values.get(name, default)
        if type(value) not in (int, float) or not 0 <= value < 1e38:
            raise self.invalid(name, value, "a number from 0 up")
        return float(value)

    def switch(self, name: str, default: bool) -> bool:
        value = self.values.get(name, default)
        if value not in (True, False):
            raise self.invalid(name, value, "true or false")
        return bool(value)

    def optional_switch(self, name: str) -> bool | None:
        return self.switch(name, False) if self.is_set(name) else None

    def tokens(self, name: str, default: int | None = None) -> frozenset[int]:
        """Return the token ids of an option that is one id, a list of them, or null."""
        value = self.values.get(name, default)
        ids = as_list(value)
        if not all(map(is_whole, ids)):
            raise self.invalid(name, value, "a token id, a list of them, or null")
        return frozenset(map(int, ids))

    def invalid(self, name: str, value: Any, wanted: str) -> ExprcError:
        """Return the error for a value that is not as `wanted`. It blames the caller or the file, whichever gave it."""
        if name in self.overridden:
            return ArgumentError("bad-option", f"{name} must be {wanted}, not {spelled(value)}.")
        return ExprcError("bad-config", f"{name} is {spelled(value)} in {self.path}; it must be {wanted}.")

    def unsupported(self, name: str, advice: str = "") -> ExprcError:
        """Return the error for a value that exprc does not implement."""
        setting = f"{name} = {spelled(self.values[name])}"
        if name in self.overridden:
            return ArgumentError("bad-option", f"exprc does not implement {setting}.")
        return ExprcError("unsupported-model", f"exprc does not implement {setting}, in {self.path}. {advice}".strip())


def is_whole(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value) and value.is_integer())


def as_list(value: Any) -> list[Any]:
    """Return the items of an option that is one item, a list of them, or null."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def spelled(value: Any, most: int = 60) -> str:
    """Return the value as JSON for an error message, cut to `most` characters."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= most else text[:most] + "…"


def _plain(value: Any) -> Any:
    """Convert a NumPy array or number, a set or a range to JSON's types."""
    return value.tolist() if hasattr(value, "tolist") else list(value)
