"""Defines what a rolled loop hands back to its function."""

from typing import Any, NamedTuple

from exprc.tracing.values.introspection import MISSING


class Rolled(NamedTuple):
    """This says how a rolled loop has ended. It has run its `else` too, if that was due."""

    variables: dict[str, Any]  # These are those that it has assigned, and that the function may still read.
    returned: Any = MISSING
    error: BaseException | None = None
