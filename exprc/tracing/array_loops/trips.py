"""Defines `Trip`, to which the tracer passes what it cannot do as usual while it traces a loop's body."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from exprc.array.differentiating import with_history
from exprc.array.expr import Expr
from exprc.array.numbers import is_symbolic
from exprc.errors import ExprcError
from exprc.ir.builders.elementwise import cast
from exprc.ir.builders.grid import resolve_grid
from exprc.ir.builders.views import reshape
from exprc.ir.graph.dtypes import BOOL
from exprc.ir.graph.nodes import Node
from exprc.tracing.array_calls import operations
from exprc.tracing.array_loops import host_calls, windows
from exprc.tracing.array_loops.checkpoints import Checkpoint
from exprc.tracing.array_loops.numbers import TripNumbers
from exprc.tracing.error_codes import UNSUPPORTED_CODES
from exprc.tracing.frames import SourceLine, without_tracing
from exprc.tracing.host_calls import constant_folding, purity
from exprc.tracing.pending.lifting import lift_after_writes
from exprc.tracing.pending.operands import Operands
from exprc.tracing.values.introspection import MISSING, name_of
from exprc.tracing.values.proxies import LazyArray, Method, is_immutable, to_real, tree_leaves

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

MAX_OPERATIONS = 4000  # A trip with more would take seconds to trace and to plan.
MAX_ITERATIONS = 20_000  # This counts calls, and the turns of the loops inside the trip that are not rolled.


class CannotRoll(BaseException):
    """This ends a speculative trace. It is no `Exception`, so that the tracer's own handlers let it pass."""

    def __init__(self, why: str, line: SourceLine | None = None, is_about_replay: bool = False) -> None:
        self.why = why
        self.line = line
        self.is_about_replay = is_about_replay  # The trace might have gone on if the call were not being recorded.


class Trip:
    """A Trip is one speculative trace of a loop's body. While it lasts, it is `tracer.trip`.

    At its first tests of data it takes the ways that `schedule` gives, and at any later one the way of a false test.
    """

    def __init__(self, tracer: Tracer, checkpoint: Checkpoint, schedule: Sequence[bool] = ()) -> None:
        self.tracer = tracer
        self.checkpoint = checkpoint
        self._schedule = schedule
        self.numbers: TripNumbers = TripNumbers(self, tracer.trip.numbers if tracer.trip else None)
        self.decisions: dict[Node, bool] = {}
        self.conditions: list[Node] = []  # Unless all of these bools are true, Python must run the trip.
        self.windows: dict[Hashable, Expr] = {}  # Equal ones are one view, so that `x[i : i + 8] += 1` writes once.
        # This numbers the traces of the outermost loop's paths, and of those of all the loops inside it.
        self.traces: Iterator[int] = tracer.trip.traces if tracer.trip else itertools.count()
        self.can_fail = False  # This is set for a loop inside it that can.

    @contextlib.contextmanager
    def running(self, lets_pass: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        """Trace the block speculatively. An error in it is left for Python to raise when it runs the trip."""
        tracer = self.tracer
        outer, tracer.trip = tracer.trip, self
        try:
            yield
        except lets_pass:
            raise
        except Exception as error:
            raise CannotRoll(f"it raises {type(error).__name__}", _line_of(error) or tracer.line()) from None
        finally:
            tracer.trip = outer

    def refuse(self, why: str, is_about_replay: bool = False) -> NoReturn:
        raise CannotRoll(why, self.tracer.line(), is_about_replay)

    def check_budget(self) -> None:
        costs, before = self.tracer.costs, self.checkpoint.costs
        if (
            costs.operations - before.operations > MAX_OPERATIONS
            or costs.iterations - before.iterations > MAX_ITERATIONS
        ):
            self.refuse("one trip is too long")

    def require(self, condition: Node) -> None:
        self.conditions.append(condition)

    def decide(self, condition: Node) -> bool:
        """Return whether one bool is true on this path."""
        if condition not in self.decisions:
            number = len(self.decisions)
            self.decisions[condition] = number < len(self._schedule) and self._schedule[number]
        return self.decisions[condition]

    def truth(self, array: Any) -> bool:
        expr = lift_after_writes(self.tracer, array)
        if not isinstance(expr, Expr) or math.prod(expr.shape) != 1:
            self.refuse("it tests an array that has not just one element")
        if expr._is_constant():
            return bool(expr)
        node = resolve_grid(expr._node)
        return self.decide(cast(reshape(node, ()) if node.ndim else node, BOOL))

    def convert(self, function: Any, args: Sequence[Any]) -> Any:
        """Call one of Python's functions of numbers on a scalar, as in `float(x.sum())`, or return MISSING."""
        if len(args) != 1 or type(array := args[0]) is not LazyArray or not isinstance(array._expr, Expr):
            return MISSING
        node = array._expr._node
        if node.ndim or node.dtype.is_complex or node in with_history([node]):
            return MISSING
        return self.numbers.convert(function, array)

    def python_number(self, array: Any) -> Any:
        """Return what `array.item()` gives, or MISSING."""
        expr = lift_after_writes(self.tracer, array)
        if not isinstance(expr, Expr) or expr.size != 1 or expr.dtype.kind not in "biuf":
            return MISSING
        if expr.dtype.kind == "b":
            return self.truth(array)
        scalar = self.tracer.work.new_lazy(Expr(reshape(resolve_grid(expr._node), ())), is_dsl=False, is_dense=False)
        return self.convert(float if expr.dtype.kind == "f" else int, [scalar])

    def through_windows(self, function: Any, operands: Operands) -> Any:
        """Carry out the call if it reads or writes a slice that moves from trip to trip, and else return MISSING."""
        is_subscript = function is operator.getitem or function is operator.setitem
        return windows.subscript(self, function, *operands.args) if is_subscript else MISSING

    def call_host(self, function: Any, operands: Operands, refusal: ExprcError | None) -> Any:
        """Call one of NumPy's functions that has no formula for these operands, for the reason in `refusal`."""
        tracer, name = self.tracer, name_of(function)
        has_symbolic = any(map(is_symbolic, tree_leaves((*operands.args, *operands.kwargs.values()))))
        if purity.is_draw(function):
            self.refuse("it draws random numbers")
        if has_symbolic and function in (operator.getitem, operator.setitem):
            self.refuse("it has a subscript that changes from trip to trip, and that has no kernel")
        is_item = function == Method("item") and len(operands.args) == 1
        if is_item and (number := self.python_number(operands.args[0])) is not MISSING:
            return number
        is_mistake = refusal is not None and refusal.code not in (*UNSUPPORTED_CODES, "not-an-integer")
        if is_mistake or not purity.only_computes(function) or operands.kwargs.get("out") is not None:
            self.refuse(f"it calls {name}, which has no kernel for these operands")
        if function in purity.ABOUT_LAYOUT:
            self.refuse(f"it calls {name}")
        if operands.long_lists or operands.others or function in purity.TO_PYTHON or function in purity.ABOUT_SHAPE:
            self.refuse(f"it calls {name}")
        if not operands.arrays and has_symbolic and type(function) is np.ufunc and not operands.kwargs:
            return operations.apply(tracer, function, *map(self._as_scalar, operands.args))
        if not (operands.arrays or has_symbolic):
            args, kwargs = operands.converted(to_real)
            result = function(*args, **kwargs)
            if is_immutable(result):
                return tracer.tape.compute(function, operands.args, operands.kwargs)
            if not operands.has_traced_numbers and constant_folding.can_hold(result):
                return constant_folding.hold(tracer, function, operands, result)
        exprs = [lift_after_writes(tracer, array) for array in operands.arrays]
        nodes = [expr._node for expr in exprs if isinstance(expr, Expr)]
        if not with_history(nodes).isdisjoint(nodes):
            self.refuse(f"a gradient is taken through {name}")
        has_mask = function is not np.where and any(node.dtype is BOOL for node in nodes[1:])
        if has_mask or purity.selects(function) or (function is np.where and len(operands.args) == 1):
            self.refuse(f"the shape of what {name} gives depends on the data")
        return host_calls.call(self, function, operands)

    def _as_scalar(self, value: Any) -> Any:
        """Return a symbolic number as one of NumPy's scalars, which is what a ufunc of numbers alone makes of it."""
        if not is_symbolic(value):
            return value
        node = value.scalar()
        return self.tracer.work.new_lazy(Expr(cast(node, node.dtype)), is_dsl=False, is_dense=False)


def _line_of(error: BaseException) -> SourceLine | None:
    """Return the last line of the user's code that the error has passed through."""
    entry, line = without_tracing(error.__traceback__), None
    while entry is not None:
        line = SourceLine(entry.tb_frame.f_code, entry.tb_lineno)
        entry = entry.tb_next
    return line
