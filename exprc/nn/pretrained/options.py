"""The options in one of a checkpoint's JSON files, read with their types checked and refused by name."""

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
    path: Path
    values: dict[str, Any]
    overridden: frozenset[str] = frozenset()  # the names whose values come from the caller, and not from the file

    def overriding(self, given: Mapping[str, Any], known: Collection[str]) -> JsonOptions:
        """With the caller's values in place of the file's, as they would be spelled in it."""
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
        value = self.values.get(name, default)
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(map(is_whole, ids)):
            raise self.invalid(name, value, "a token id, a list of them, or null")
        return frozenset(map(int, ids))

    def invalid(self, name: str, value: Any, wanted: str) -> ExprcError:
        if name in self.overridden:
            return ArgumentError("bad-option", f"{name} must be {wanted}, not {spelled(value)}.")
        return ExprcError("bad-config", f"{name} is {spelled(value)} in {self.path}; it must be {wanted}.")

    def unsupported(self, name: str, advice: str = "") -> ExprcError:
        setting = f"{name} = {spelled(self.values[name])}"
        if name in self.overridden:
            return ArgumentError("bad-option", f"exprc does not implement {setting}.")
        return ExprcError("unsupported-model", f"exprc does not implement {setting}, in {self.path}. {advice}".strip())


def is_whole(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value) and value.is_integer())


def spelled(value: Any, most: int = 60) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= most else text[:most] + "…"


def _plain(value: Any) -> Any:
    """NumPy's arrays and numbers, sets and ranges, in JSON's types."""
    return value.tolist() if hasattr(value, "tolist") else list(value)
