"""Puts back what a journaled function has assigned, if the function raises or its pending work fails."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from exprc.array.expr import Array, Expr
from exprc.array.protocol import active
from exprc.engines.tensor import Tensor
from exprc.ir.graph.nodes import Node
from exprc.tracing.pending.operands import lift
from exprc.tracing.python.rules.registry import rule_for
from exprc.tracing.values.proxies import LazyArray

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


class Assignment(NamedTuple):
    owner: Expr  # a parameter or a buffer
    tensor: Tensor
    old: LazyArray


@dataclass
class Journal:
    """The parameters and buffers that a function has used, and its first assignment to each, by their identities."""

    used: dict[int, Expr] = field(default_factory=dict)
    assigned: dict[int, Assignment] = field(default_factory=dict)


class _Undo(NamedTuple):
    """It holds no lazy array, which the last launch would have to compute."""

    tensor: Tensor
    old: Node | Tensor  # a formula if the assignment is pending, and a copy if it has been made
    span: range  # the numbers of the lazy arrays from the assignment to the function's end


class Journals:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.open: list[Journal] = []
        self._undos: list[_Undo] = []  # for the functions that have ended, and whose work can still fail

    def note_write(self, owner: Expr, tensor: Tensor, before: Node) -> None:
        old = self._tracer.work.new_lazy(Array(before), is_dsl=True, is_dense=True)
        for journal in self.open:
            journal.assigned.setdefault(id(owner), Assignment(owner, tensor, old))

    def close(self, has_raised: bool) -> None:
        work, undos = self._tracer.work, []
        end = work.next_number()
        for _, tensor, old in self.open.pop().assigned.values():
            if old._value is not None or old in work:  # or else a failure has dropped the assignment
                undos.append(
                    _Undo(tensor, old._expr._node if old._value is None else old._value, range(old._number, end))
                )
        self._undos += undos
        if has_raised:
            self._write(undos)

    def have_assigned(self) -> bool:
        """Whether a function that is still running has."""
        return any(journal.assigned for journal in self.open)

    def need_outcome(self) -> bool:
        """Whether a failure of the pending work would leave something to put back."""
        return any(not isinstance(undo.old, Node) for undo in self._undos)

    def note_success(self) -> None:
        self._undos = []

    def note_failure(self, first_lost: int = 0) -> None:
        """The pending work from that lazy array's number on has been dropped, and with it the end of some functions."""
        self._undos = [x for x in self._undos if x.span.start < first_lost or not isinstance(x.old, Node)]
        self._write([undo for undo in self._undos if undo.span.stop > first_lost])

    def _write(self, undos: list[_Undo]) -> None:
        work = self._tracer.work
        for tensor, old, _ in reversed(undos):
            self._tracer.abandon_recording()
            work.memories.note_write(target := lift(self._tracer, tensor))
            target._node = old if isinstance(old, Node) else lift(self._tracer, old)._node
            work.can_redo = False


def with_old_values(function: Callable[[], Any]) -> tuple[Any, tuple[tuple[Any, Any], ...]]:
    """The function's result, and each parameter or buffer that it has assigned, paired with its value from before.

    They get those values back if the function raises, even where the error shows only once its formulas are computed.
    Only a traced call knows of any: in another, an assignment is made at once.
    """
    return function(), ()


@rule_for(with_old_values)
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


rule_for(is_journaled)(lambda tracer: bool(tracer.journals.open))


def check_unknown(known: MutableMapping[int, Any], check: Callable[[list[Any]], None]) -> None:
    """Give `check` the parameters and buffers that the journaled function has used, and whose identities are not known.

    If it returns, they are added to `known`. A replay leaves it out.
    """


@rule_for(check_unknown)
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
