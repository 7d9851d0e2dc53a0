"""What the parameters and buffers that a function assigns held before, so that its caller can take that back."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from exprc.tracing.python import models

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


def with_old_values(function: Callable[[], Any]) -> tuple[Any, tuple[tuple[Any, Any], ...]]:
    """The function's result, and each parameter or buffer that it has assigned, paired with its value from before.

    Only a traced call knows of any: in another, an assignment is made at once.
    """
    return function(), ()


@models.models(with_old_values)
def _with_old_values(tracer: Tracer, function: Any) -> Any:
    tracer.journals.append(journal := dict[int, tuple[Any, Any]]())
    try:
        return tracer.call(function), tuple(journal.values())
    finally:
        tracer.journals.pop()


def is_journaled() -> bool:
    """Whether a caller will get the old value of what is assigned now."""
    return False


models.models(is_journaled)(lambda tracer: bool(tracer.journals))
