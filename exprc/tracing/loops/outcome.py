"""Defines how instrumented code names a loop, and what a rolled loop hands back to its function."""

import types
from dataclasses import dataclass
from typing import Any, NamedTuple

from exprc.tracing.values.introspection import MISSING


@dataclass(frozen=True, eq=False)
class LoopAddress:
    """This names a loop by its function's code, and by its position among that function's `scopes.own_loops`."""

    code: types.CodeType
    position: int
    hooks: types.ModuleType  # Its instrumented code calls these.


class BetterUnrolled(Exception):
    """The loop is so short that it is best traced trip by trip."""


class Rolled(NamedTuple):
    """This says how a rolled loop has ended. It has run its `else` too, if that was due."""

    variables: dict[str, Any]  # These are those that it has assigned, and that the function may still read.
    returned: Any = MISSING
    error: BaseException | None = None
