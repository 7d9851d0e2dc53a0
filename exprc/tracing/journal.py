"""What a function does with parameters and buffers, so that its caller can check that, and take it back."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from typing import TYPE_CHECKING, Any

from exprc.array.protocol import active
from exprc.tracing.pending.journals import Journal
from exprc.tracing.python import models

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


def with_old_values(function: Callable[[], Any]) -> tuple[Any, tuple[tuple[Any, Any], ...]]:
    """The function's result, and each parameter or buffer that it has assigned, paired with its value from before.

    They get those values back if the function raises, even where the error shows only once its formulas are computed.
    Only a traced call knows of any: in another, an assignment is made at once.
    """
    return function(), ()


@models.models(with_old_values)
def _with_old_values(tracer: Tracer, function: Any) -> Any:
    tracer.journals.open.append(journal := Journal())
    try:
        result = tracer.call(function)
    except BaseException:
        tracer.journals.close(has_raised=True)
        raise
    tracer.journals.close(has_raised=False)
    return result, tuple([(x.owner, x.old) for x in journal.assigned.values()])


def is_journaled() -> bool:
    """Whether a caller will get the old value of what is assigned now."""
    return False


models.models(is_journaled)(lambda tracer: bool(tracer.journals.open))


def check_unknown(known: MutableMapping[int, Any], check: Callable[[list[Any]], None]) -> None:
    """Give `check` the parameters and buffers that the journaled function has used, and whose identities are not known.

    If it returns, they are added to `known`. A replay leaves it out.
    """


@models.models(check_unknown)
def _check_unknown(tracer: Tracer, known: MutableMapping[int, Any], check: Callable[[list[Any]], None]) -> None:
    if not (unknown := {key: x for key, x in tracer.journals.open[-1].used.items() if key not in known}):
        return
    if tracer.effects.pending and not tracer.recording:  # the call may have made them, and be about to store them
        tracer.barrier("it uses a new parameter")
    token = active.set(None)
    try:
        check([*unknown.values()])
    finally:
        active.reset(token)
    known.update(unknown)
