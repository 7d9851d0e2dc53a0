"""Tracks what a function does with layers' parameters and buffers, so that its assignments can be rolled back.

A training step runs its forward pass through `with_old_values`, which keeps a *journal* for it. If the pass raises,
each parameter or buffer that it assigned gets its old value back. The pass's operations are lazy, so its error may
show only at a later flush, and the journal's entries are kept until that flush has succeeded.

The three public functions do nothing in a plain call. In a traced one, the tracer runs the rule below each instead.
"""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from exprc.array.expr import Array, Expr
from exprc.array.protocol import active
from exprc.engines.tensor import Tensor
from exprc.ir.graph.nodes import Node
from exprc.tracing.pending.lifting import lift
from exprc.tracing.python.rules.registry import rule_for
from exprc.tracing.values.proxies import LazyArray

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


def with_old_values(function: Callable[[], Any]) -> tuple[Any, tuple[tuple[Any, Any], ...]]:
    """Return the function's result, and each parameter or buffer that it has assigned, paired with its old value.

    They get those values back if the function raises, even where the error shows only once its formulas are computed.
    Only a traced call knows of any: in another, an assignment is made at once.
    """
    return function(), ()


@rule_for(with_old_values)
def _with_old_values(tracer: Tracer, function: Any) -> Any:
    journal = Journal()
    tracer.journals.open.append(journal)
    try:
        result = tracer.call(function)
    except BaseException:
        tracer.journals.close(has_raised=True)
        raise
    tracer.journals.close(has_raised=False)
    return result, tuple([(assignment.owner, assignment.old) for assignment in journal.assigned.values()])


def is_journaled() -> bool:
    """Return whether this runs inside `with_old_values`, whose caller will get the old value of what is assigned."""
    return False


@rule_for(is_journaled)
def _is_journaled(tracer: Tracer) -> bool:
    return bool(tracer.journals.open)


def check_unknown(known: MutableMapping[int, Any], check: Callable[[list[Any]], None]) -> None:
    """Give `check` the parameters and buffers that the journaled function has used, and whose identities are not known.

    If `check` returns, they are added to `known`. A replay leaves this call out.
    """


@rule_for(check_unknown)
def _check_unknown(tracer: Tracer, known: MutableMapping[int, Any], check: Callable[[list[Any]], None]) -> None:
    unknown = {key: owner for key, owner in tracer.journals.open[-1].used.items() if key not in known}
    if not unknown:
        return
    if tracer.effects.pending and not tracer.recording:  # the call may have made them, and be about to store them
        tracer.barrier("it uses a new parameter")
    token = active.set(None)
    try:
        check([*unknown.values()])
    finally:
        active.reset(token)
    known.update(unknown)


class Assignment(NamedTuple):
    """This is a function's first write to a parameter or a buffer."""

    owner: Expr  # the parameter or the buffer
    tensor: Tensor
    old: LazyArray


@dataclass
class Journal:
    """The parameters and buffers that a function has used, and its first assignment to each, by their identities."""

    used: dict[int, Expr] = field(default_factory=dict)
    assigned: dict[int, Assignment] = field(default_factory=dict)


class _Undo(NamedTuple):
    """An assignment of a function that has ended. It holds no lazy array, which the last flush would then compute."""

    tensor: Tensor
    old: Node | Tensor  # a formula if the assignment is pending, and a copy if it has been made
    span: range  # the numbers of the lazy arrays from the assignment to the function's end


class Journals:
    """The journals of one traced call."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.open: list[Journal] = []  # for the functions that are running, with the innermost last
        self._undos: list[_Undo] = []  # for the functions that have ended, and whose work can still fail

    def note_write(self, owner: Expr, tensor: Tensor, before: Node) -> None:
        """Keep the value that a parameter or a buffer has before a write, in each journal that has none for it yet."""
        old = self._tracer.work.new_lazy(Array(before), is_dsl=True, is_dense=True)
        for journal in self.open:
            journal.assigned.setdefault(id(owner), Assignment(owner, tensor, old))

    def close(self, has_raised: bool) -> None:
        """End the innermost journal, and roll its assignments back if its function has raised."""
        work, undos = self._tracer.work, []
        end = work.next_number()
        for _, tensor, old in self.open.pop().assigned.values():
            if old._value is not None:
                undos.append(_Undo(tensor, old._value, range(old._number, end)))
            elif old in work:  # otherwise a failure has dropped the assignment
                undos.append(_Undo(tensor, old._expr._node, range(old._number, end)))
        self._undos += undos
        if has_raised:
            self._roll_back(undos)

    def have_assigned(self) -> bool:
        """Return whether a function that is still running has made an assignment."""
        return any(journal.assigned for journal in self.open)

    def need_outcome(self) -> bool:
        """Return whether a failure of the pending work would leave an assignment to roll back."""
        return any(not isinstance(undo.old, Node) for undo in self._undos)

    def note_success(self) -> None:
        """Forget the functions that have ended, since their work has run without an error."""
        self._undos = []

    def note_failure(self, first_lost: int = 0) -> None:
        """Roll back the functions that lost their end when the work from that lazy array's number on was dropped."""
        # An assignment that was itself dropped while it was pending has nothing to undo.
        self._undos = [undo for undo in self._undos if undo.span.start < first_lost or not isinstance(undo.old, Node)]
        self._roll_back([undo for undo in self._undos if undo.span.stop > first_lost])

    def _roll_back(self, undos: list[_Undo]) -> None:
        """Add pending writes that put the old values back."""
        work = self._tracer.work
        for tensor, old, _ in reversed(undos):
            self._tracer.abandon_recording()
            target = lift(self._tracer, tensor)
            work.inputs.note_write(target)
            target._node = old if isinstance(old, Node) else lift(self._tracer, old)._node
            work.can_run_eagerly = False
