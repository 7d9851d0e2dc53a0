"""Ends the recording of a rerun, or turns the rest of the call plain, where tracing has reached one of its limits.

The limits on cost are in `costs.py`. The others are Python's recursion limit and what `np.errstate` asks for.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from exprc.array.differentiating import open_marks
from exprc.tracing import costs, errstate, frames

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

_LOOP_TOO_LONG = "a loop is too long to unroll"


def check_errstate(tracer: Tracer) -> None:
    """Turn plain if `np.errstate` asks for reports that kernels do not give."""
    if errstate.raises() and tracer.can_be_plain():
        tracer.turn_plain("np.errstate asks for floating-point errors, which only NumPy's own loops report")


def check_stack_depth(tracer: Tracer) -> None:
    """Turn plain in a deep recursion, which the frames of the hooks could otherwise bring to Python's limit."""
    if tracer.plain_reason is None and frames.is_stack_deep() and tracer.can_be_plain() and not tracer.fullgraph:
        tracer.turn_plain("its recursion is too deep")


def count_iteration(tracer: Tracer) -> None:
    """Count one turn of a loop or one call of a function, and check the budget."""
    tracer.costs.iterations += 1
    tracer.costs.spent += costs.ITERATION
    if tracer.sizes and tracer.costs.iterations > tracer.sizes.most_iterations:
        tracer.stop_recording(_LOOP_TOO_LONG)
    check_budget(tracer, may_turn_plain=True)


def check_budget(tracer: Tracer, may_turn_plain: bool = False) -> None:
    """Stop recording, turn plain or flush, if the call has grown too long or too costly.

    A call may turn plain only at the start of an iteration, and never inside an operation.
    """
    if tracer.trip is not None:
        tracer.trip.check_budget()
        return
    account, recording = tracer.costs, tracer.recording
    is_over_budget = account.is_too_long_to_record() if recording else account.is_losing()
    if may_turn_plain and recording and len(recording.prologue) > costs.MAX_GUARDS and tracer.may_be_plain():
        tracer.stop_recording("it reads too many values to check them all")
    if not is_over_budget or tracer.fullgraph:
        return
    if not tracer.may_be_plain():
        _flush_if_too_long(tracer)
    elif may_turn_plain:
        tracer.stop_recording(_LOOP_TOO_LONG)
        if account.is_losing():
            tracer.turn_plain("tracing it costs more than fusion saves")


def _flush_if_too_long(tracer: Tracer) -> None:
    """Bound the pending work of a call that cannot turn plain. What a gradient passes through must stay pending."""
    account = tracer.costs
    is_too_long = account.operations > costs.MAX_PENDING or account.iterations > costs.MAX_PENDING_ITERATIONS
    if not is_too_long or open_marks.get():
        return
    account.iterations = 0
    tracer.stop_recording(_LOOP_TOO_LONG)
    if tracer.is_dry_run:
        tracer.work.flush()
    else:
        tracer.barrier(_LOOP_TOO_LONG)
