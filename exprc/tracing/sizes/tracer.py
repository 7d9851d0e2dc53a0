"""Makes the dry run that records a sized replay.

Each real array in it has its sizes, whether it comes from outside, from a flush or from a host step. A dry run cannot
write, so it is abandoned if a write has to be made before the call's end.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NoReturn

from exprc.array.constants import Varying
from exprc.array.expr import Array, Expr
from exprc.engines.runner import runner_of
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import type_operation
from exprc.tracing import costs
from exprc.tracing.pending.inputs import InputArrays
from exprc.tracing.pending.outputs import LiveArrays, nodes_of
from exprc.tracing.pending.work import PendingWork
from exprc.tracing.replay.number_tape import NumberTape
from exprc.tracing.replay.recording import Recording
from exprc.tracing.replay.sources import Read, comma_separated
from exprc.tracing.replay.steps import ReplayStep, Risk
from exprc.tracing.sizes.flush import SizedFlush
from exprc.tracing.sizes.symbols import Lengths, Symbols
from exprc.tracing.sizes.table import SizeTable, Step
from exprc.tracing.tracer import TraceOptions, Tracer

# Where a plain call is quicker than a load, a table makes this many loads, and then serves only by its shortcuts.
FREE_LOADS = 64


class SizedTracer(Tracer):
    """This tracer's recording is abandoned, and the dry run stopped, wherever another's would end."""

    sizes: Symbols

    def __init__(self, options: TraceOptions, lengths: Lengths, most_iterations: int) -> None:
        super().__init__(options._replace(is_dry_run=True))
        self.tape = _SizedTape(self)
        self.recording = recording = Recording(self.tape, self.local_objects, options.integers)
        self._original_tuples = recording.guards.original_tuples
        self.sizes = recording.guards.sizes = Symbols(recording, self.tape, lengths, most_iterations)
        self.work = _SizedWork(self)
        self.launch_count = 0  # of kernels
        # These are the latest flush's table, and the variable in which a replay has that flush's executables.
        self.table, self._executables = SizeTable(), ""

    def close(self) -> None:
        super().close()
        vars(self).update(sizes=None)  # It leads to the call's arguments, which must not wait for the collector.

    def abandon(self) -> NoReturn:
        self.recording = None
        self._stop()

    def live_recording(self) -> Recording:
        return self.recording or self.abandon()

    def stop_recording(self, why: str) -> None:
        self.abandon()

    def abandon_recording(self) -> None:
        self.abandon()

    def add_launch(self, step: Step) -> str:
        """Add a step to the table of the flush that is running, and return the source of its executable."""
        self.table.steps.append(step)
        return f"{self._executables}[{len(self.table.steps) - 1}]"

    def record_flush(self, flush: SizedFlush) -> None:
        """Record the flush, after a look-up that tests the guards of all sizes so far, and gives its executables."""
        recording, sizes = self.live_recording(), self.sizes
        position = len(recording.steps)
        self.table, self._executables = SizeTable(), recording.sources.new_variable("r" if position else "v")
        flush.run()
        if sizes.scope.open_hashes:
            self.abandon()
        self.table.complete(sizes)
        if self.may_be_plain() and self.costs.saved < costs.LAUNCH * self.launch_count:
            self.table.loads_left = FREE_LOADS
        look_up = f"{recording.sources.constant(self.table)}[{comma_separated(sizes.key_sources) or '()'}]"
        if position:
            recording.steps.insert(position, ReplayStep(f"{self._executables} = {look_up}", Risk.MAY_FAIL))
        else:
            recording.prologue.append(Read(self._executables, look_up))


class _SizedTape(NumberTape):
    def compute(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reveal: bool = False) -> Any:
        """Join tuples without looking at their items, so that `x.shape[:-1] + (2,)` pins no length."""
        if function is operator.add and type(args[0]) is type(args[1]) is tuple:
            return args[0] + args[1]
        return super().compute(function, args, kwargs, reveal)


class _SizedInputs(InputArrays):
    def __init__(self, sizes: Symbols) -> None:
        super().__init__()
        self._sizes = sizes

    def add(self, owner: Any, data: Any, expr: Expr | None = None) -> Expr:
        """Give the expression the array's sizes in place of its present lengths and strides."""
        expr = super().add(owner, data, expr)
        if (sized := self._sizes.of_array(data)) and (array := self.of(expr)):
            dtype = array.leaf.dtype
            array.leaf = expr._node = Varying(type_operation(ir.Input(sized.shape, dtype)), (), data)
            if type(expr) is Array and sized.strides is not None:
                expr._strides = tuple([stride * dtype.size for stride in sized.strides])
        return expr


class _SizedWork(PendingWork):
    _tracer: SizedTracer

    def __init__(self, tracer: SizedTracer) -> None:
        super().__init__(tracer)
        self.inputs = _SizedInputs(tracer.sizes)

    def peek(self, expr: Any) -> Any:
        self._tracer.abandon()

    def verify(self) -> None:
        if self.requirements:
            self._tracer.abandon()

    def flush(self, wanted: Sequence[Any] = (), *, is_last: bool = False, before_unseen_code: bool = False) -> None:
        tracer = self._tracer
        if tracer.is_stopped and is_last:
            return
        scope = tracer.sizes.scope
        is_useless = scope.is_all_pinned() and (is_last or bool(scope.symbols))
        if is_useless or not runner_of(tracer.engine()).can_plan_sizes or (self.inputs.written and not is_last):
            tracer.abandon()
        tracer.local_objects.drop_unused()
        if self.is_empty() and not is_last:
            self.inputs.reset()
            return
        live = LiveArrays(tracer, list(self._alive.values()), wanted, is_last)
        stored = [*nodes_of(live.computed), *(target.leaf for target in self.inputs.written)]
        store_cost = sum(map(costs.pass_over, stored))
        holds_number = not is_last and any(lazy._on_use for lazy in live.computed)
        if holds_number or self._is_for_numpy(live.computed, store_cost):
            tracer.abandon()
        tracer.costs.add_launch(store_cost)
        tracer.record_flush(SizedFlush(tracer, live, is_last))
