"""One call of a jitted function whose own Python runs. It is recorded for a replay for as long as that stays right."""

from __future__ import annotations

import copy
import operator
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np

from exprc.array import constants, mutation
from exprc.array.differentiating import open_marks, with_history, without_value
from exprc.array.expr import Expr
from exprc.array.numbers import TracedNumber, revealed
from exprc.array.protocol import Indices, active
from exprc.config import plan_collectors
from exprc.engines.cpu.engine import shared_engine
from exprc.engines.engine import ComputeEngine
from exprc.engines.records import Device
from exprc.engines.report import Report
from exprc.engines.tensor import Tensor
from exprc.errors import ArgumentError, DTypeError, ExprcError
from exprc.interop import foreign
from exprc.ir.graph.nodes import Node
from exprc.tracing import costs, errstate, frames
from exprc.tracing.costs import Costs
from exprc.tracing.effects import Effects
from exprc.tracing.frames import SourceLine
from exprc.tracing.host_calls import libraries
from exprc.tracing.pending import launching
from exprc.tracing.pending.flush import PendingWork
from exprc.tracing.pending.inputs import OverlapsPendingWrite
from exprc.tracing.pending.operands import lift
from exprc.tracing.pending.requirements import Requirement
from exprc.tracing.python import attributes, calls, containers, iteration, operators
from exprc.tracing.replay.number_tape import NumberTape
from exprc.tracing.replay.recording import Recording
from exprc.tracing.replay.sources import Unrecordable
from exprc.tracing.rollback import Journals
from exprc.tracing.values.introspection import name_of
from exprc.tracing.values.local_objects import LocalObjects
from exprc.tracing.values.proxies import LazyArray, ReplayConstant, is_array, to_real, tree_map, unwrap_computed


class Reason(NamedTuple):
    """Why a call is not at the level above, and where."""

    text: str
    line: SourceLine | None


class StopTracing(BaseException):
    """Ends a call that must change nothing, past the user's `except Exception`."""


@dataclass(frozen=True)
class TraceOptions:
    """What the function and its arguments settle before the call starts."""

    engine: ComputeEngine | None
    is_whole: bool = False  # `fullgraph`
    always_compiles: bool = False
    needs_kernels: bool = False  # it has tensors, Dask arrays or narrow floats, or takes a gradient
    is_never_plain: bool = False
    gives_tensors: bool = False
    chunked_arguments: frozenset[int] = frozenset()  # the identities of the Dask arrays among them
    has_foreign: bool = False
    is_explaining: bool = False  # it must change nothing
    reports_kernels: bool = False
    integers: dict[str, Any] = field(default_factory=dict)


class Tracer:
    def __init__(self, options: TraceOptions) -> None:
        self.options, self._engine = options, options.engine
        self.entry: types.FrameType | None = None  # the frame that calls the function, while it runs
        self.errstate_at_entry = errstate.current()
        self.gives_tensors, self.is_whole = options.gives_tensors, options.is_whole
        self.is_chunked = bool(options.chunked_arguments)
        self.is_explaining, self.needs_kernels = options.is_explaining, options.needs_kernels
        self.own, self.costs, self.tape = LocalObjects(), Costs(), NumberTape(self)
        self.work, self.effects = PendingWork(self), Effects(self)
        self.recording: Recording | None = Recording(self, options.integers)
        self.originals = self.recording.originals
        self.reason: Reason | None = None  # why it cannot be replayed
        self.plain_reason: Reason | None = None  # why it went on plain
        self.is_stopped = self.has_run_unseen_code = False
        self.refusal: ExprcError | None = None
        self.protected = 0  # how many `try` and `with` statements it is inside
        self.attempt: Any = None  # the array operation that is being added
        # Each with its function, and its place in that closure.
        self.outside_cells: dict[int, tuple[types.CellType, Any, int]] = {}
        self.last_line: SourceLine | None = None  # of an array operation
        self.host_steps: list[tuple[str, SourceLine | None]] = []
        self.reports: list[Report] | None = [] if options.reports_kernels else None
        self.followers: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = []  # the calls to make at the end
        self.journals = Journals(self)
        self._tensors: dict[int, tuple[Expr, Tensor]] = {}  # of layers' parameters
        self._generators: dict[int, tuple[Any, Any]] = {}

    def line(self) -> SourceLine | None:
        return frames.users_line(self.entry)

    # The engine

    def engine(self) -> ComputeEngine:
        return self._engine or shared_engine()

    def is_on_another_engine(self, array: Any) -> bool:
        return type(array) is Tensor and self._engine not in (None, array.engine)

    def meet(self, engine: ComputeEngine) -> None:
        """The call reads a tensor of this engine."""
        self._engine, self.needs_kernels = self._engine or engine, True

    def recipe(self) -> Callable[[], ComputeEngine] | None:
        return None if self.options.engine is None else self.options.engine._recipe()

    def has_no_data(self) -> bool:
        return not self.engine()._backend.has_data

    def may_use_numpy(self) -> bool:
        """Whether NumPy may do work that kernels could, because it is cheaper."""
        return not self.is_explaining and (self.plain_reason is not None or self.may_be_plain())

    def may_be_plain(self) -> bool:
        if self.needs_kernels or self.options.always_compiles or self.is_whole or plan_collectors:
            return False
        return self.engine().device() is Device.CPU and not self.engine()._backend.store.strict

    def is_foreign(self, value: Any) -> bool:
        """Whether it is another library's array that the call may fuse."""
        return (self.options.has_foreign and libraries.library_of(value) is not None) or self.is_chunked_array(value)

    def is_chunked_array(self, value: Any) -> bool:
        return self.is_chunked and foreign.is_chunked(value)

    def stands_for_dask(self, value: Any) -> bool:
        """Whether it is a Dask array, or a lazy one that will be. What has no formula is then left to Dask."""
        if self.is_chunked and type(value) is LazyArray and value._value is None:
            return isinstance(value._expr, Expr) and launching.is_chunked(value._expr._node)
        return self.is_chunked_array(to_real(value))

    def takes_for_array(self, value: Any) -> bool:
        return is_array(value) or self.is_foreign(value)

    # Recording

    def stop_recording(self, why: str) -> None:
        if self.recording is None:
            return
        self.recording, self.reason = None, Reason(why, self.line() or self.last_line)
        if self.is_whole:
            where = f" at {self.reason.line}" if self.reason.line else ""
            self.refusal = ArgumentError(
                "not-replayable", f"with fullgraph=True the whole function must replay, but{where} {why}."
            )
            self._stop()

    def abandon_recording(self) -> None:
        """The call is about to raise, so there is nothing to replay."""
        if self.protected:
            self.stop_recording("it raises an exception inside `try` or `with`")
        self.reason = self.reason or Reason("NumPy takes an operation that exprc does not", self.line())
        self.recording = None

    def recorded(self) -> _Recorded:
        """The block adds to the recording, which ends if that cannot be done. Without one, the block is cut short."""
        return _Recorded(self)

    def observe(self, value: Any, source: str, *parts: Any) -> Any:
        """What the code sees for a value from outside. A replay reads it from `source`, formatted with the parts."""
        if (recording := self.recording) is None:
            return value
        try:
            return recording.read(value, source.format(*map(recording.name, parts)))
        except Unrecordable as failure:
            why = failure.args[0]
        self.stop_recording(why)
        return value

    def expect(self, condition: str, *parts: Any) -> None:
        if self.recording:
            with self.recorded() as recording:
                recording.require(condition.format(*map(recording.name, parts)))

    def expect_same(self, value: Any) -> None:
        """Require this very object, without keeping it alive."""
        try:
            self.expect("{} is {}()", value, ReplayConstant(weakref.ref(value)))
        except TypeError:
            self.stop_recording(f"it depends on the identity of a {type(value).__name__}")

    def check_known(self, value: Any) -> None:
        if self.recording and not self.recording.known(value):
            with self.recorded() as recording:
                recording.name(value)

    def note_host_step(self, function: Any) -> None:
        self.costs.spent += costs.OPERATION
        self.costs.unrolled += 1
        self.costs.in_numpy += costs.PLAIN_OPERATION
        if self.is_explaining:
            self.host_steps.append((name_of(function), self.line()))

    def stand_in_for(self, generator: Any) -> Any:
        """A copy that `explain` draws from."""
        return self._generators.setdefault(id(generator), (generator, copy.deepcopy(generator)))[1]

    # Refusing

    def refuse(self, error: ExprcError) -> NoReturn:
        """Raise an error that the undecorated function would not. It ends the call even if that catches it."""
        self.refusal, self.recording = self.refusal or error, None
        raise error

    def refuse_to_lose_gradient(self, why: str) -> NoReturn:
        self.refuse(
            DTypeError(
                "gradient-lost",
                f"a gradient is being taken through this value, and would be lost: {why}. "
                "If it should be a constant, pass it through exprc.stop_gradient.",
            )
        )

    def refuse_without_data(self, why: str) -> NoReturn:
        where = "a Dask array has no values until it is computed" if self.is_chunked else "a scan has no data"
        self.refuse(DTypeError("data-dependent", f"{why}, and {where}."))

    def refuse_library(self) -> NoReturn:
        self.refuse(
            DTypeError(
                "unsupported-array",
                "this needs an operation of the array's own library, which cannot follow a layer or a gradient. "
                "Pass np.asarray of the array.",
            )
        )

    def _stop(self) -> NoReturn:
        self.is_stopped = True
        raise StopTracing

    # Values

    def real(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self.originals:
            return self.originals[id(value)][0]
        if kind is tuple and self.originals:
            items = tuple(map(self.real, value))
            return value if all(map(operator.is_, items, value)) else items
        return to_real(value)

    def value_of(self, value: Any, why: str, only_looks: bool = False, any_will_do: bool = False) -> Any:
        """What NumPy would have for an array or a number. See `check_has_values` for the options."""
        value = unwrap_computed(value)
        if type(value) is TracedNumber:
            return revealed(value)
        if not (is_array(value) or self.is_chunked_array(value)):
            return value
        if (
            type(value) is LazyArray
            and isinstance(value._expr, Expr)
            and value._expr._is_constant()
            and not value._expr.ndim
        ):
            constant = constants.value_of(value._expr._node)
            return constant[()] if mutation.is_number(value._expr) else constant
        self.stop_recording(why)
        self.check_has_values([value], why, only_looks, any_will_do)
        if not open_marks.get() or type(value) is not LazyArray:
            self.work.flush()
        value = self.work.present(value)
        if type(value) is Tensor:
            return np.asarray(value)[()]
        return self.work.peek(self._lifted(value)) if type(value) is LazyArray or isinstance(value, Expr) else value

    def _lifted(self, array: Any) -> Any:
        try:
            return lift(self, array)
        except OverlapsPendingWrite:
            self.stop_recording("it uses an array after writing to another that overlaps it")
            self.work.flush()
            return lift(self, unwrap_computed(array))

    def check_has_values(
        self, arrays: Sequence[Any], why: str, only_looks: bool = False, any_will_do: bool = False
    ) -> None:
        """Refuse to compute what a gradient passes through, and what has no data.

        Code that `only_looks` at the values loses no gradient. A host step takes the same course for any values.
        """
        if not (self.is_chunked or open_marks.get() or self.has_no_data()):
            return
        exprs = [x._expr if type(x) is LazyArray else x for x in arrays if type(x) is LazyArray or isinstance(x, Expr)]
        nodes = [part._node for x in exprs for part in ([x] if isinstance(x, Expr) else [x._values, x._mask])]
        is_made_up = self.has_no_data() and not any_will_do
        if is_made_up and (any(type(x) is Tensor for x in arrays) or not all(map(constants.is_constant, nodes))):
            self.refuse_without_data(why)
        if self.is_chunked and (any(map(foreign.is_chunked, arrays)) or any(map(launching.is_chunked, nodes))):
            self.refuse_without_data(why)
        if not (without_value if only_looks else with_history)(nodes).isdisjoint(nodes):
            self.refuse_to_lose_gradient(why)

    def make_readable(self, arrays: Sequence[Any], why: str) -> None:
        """Make these arrays real and up to date, for NumPy's code that only reads them."""
        self.check_has_values(arrays, why, any_will_do=True)
        if self.work.memories.written or any(type(unwrap_computed(x)) is LazyArray for x in arrays):
            self.work.flush(arrays)

    # Unseen code

    def barrier(self, why: str, *operands: Any) -> None:
        """Finish all that is pending, and put real arrays wherever unseen code could look."""
        self.stop_recording(why)
        if self.is_explaining or self.is_stopped:
            self._stop()
        given, stored = self.own.arrays_in(operands), self.own.arrays_in(self.effects.values())
        self.check_has_values([x for x in given if not self.stands_for_dask(x)], why)
        if open_marks.get():
            self.check_has_values(stored, f"it is stored outside the function, and then {why}")
        self.costs.spent += costs.BARRIER
        self.work.flush(given + stored, is_exposed=True)
        self.make_real()
        frames.make_variables_real(self.entry)

    def make_real(self) -> None:
        self.own.make_real()
        if self.effects.drop_uncomputed() and self.refusal is None:
            self.refusal = ArgumentError(
                "traced-value", "a gradient inside `backward` has no values, so it cannot be stored outside."
            )
        self.effects.apply()
        self._tensors.clear()
        if not self.needs_kernels:  # otherwise they may still hold lazy arrays
            self.own.release()

    def suspend(self, why: str, *operands: Any) -> None:
        self.barrier(why, *operands)
        self.has_run_unseen_code = True
        active.set(None)

    def resume(self) -> None:
        if self.plain_reason is None and errstate.raises() and self._can_be_plain():
            self.plain_reason = Reason("np.errstate asks for floating-point errors", self.line())
            self.own.is_closed = True
        if self.plain_reason is None and self.entry is not None:
            active.set(self)

    def run_unseen(self, why: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.suspend(why, function, *args, *kwargs.values())
        try:
            return self.real(function)(*map(self.real, args), **{name: self.real(x) for name, x in kwargs.items()})
        finally:
            self.resume()

    # Turning plain

    def _can_be_plain(self) -> bool:
        """Whether plain would be right. `may_be_plain` asks whether it may be chosen for its cost."""
        if self.options.is_never_plain:
            return False
        return not (self.gives_tensors or self.is_chunked or open_marks.get() or self.has_no_data())

    def follow_errstate(self) -> None:
        if errstate.raises() and self._can_be_plain():
            self.turn_plain("np.errstate asks for floating-point errors, which only NumPy's own loops report")

    def turn_plain(self, why: str) -> None:
        """Run the rest of the call on real arrays."""
        self.stop_recording(why)
        self.plain_reason = Reason(why, self.line())
        self.suspend(why)
        self.own.is_closed = True

    def count_trip(self) -> None:
        self.costs.trips += 1
        self.costs.spent += costs.TRIP
        self.keep_within_budget(may_turn=True)

    def keep_stack_shallow(self) -> None:
        """Hooks add frames, which must not bring a recursion to Python's limit."""
        if self.plain_reason is None and frames.is_stack_deep() and self._can_be_plain() and not self.is_whole:
            self.turn_plain("its recursion is too deep")

    def keep_within_budget(self, may_turn: bool = False) -> None:
        """A call turns plain only at the start of a trip or a call, and never inside an operation."""
        account = self.costs
        is_over = account.is_too_long_to_record() if self.recording else account.is_losing()
        if may_turn and self.recording and len(self.recording.guards) > costs.MAX_GUARDS and self.may_be_plain():
            self.stop_recording("it reads too many values to check them all")
        if not is_over or self.is_whole:
            return
        if self.may_be_plain():
            if may_turn:
                self.stop_recording("a loop is too long to unroll")
                if account.is_losing():
                    self.turn_plain("tracing it costs more than fusion saves")
        elif (account.operations > costs.MAX_PENDING or account.trips > 50 * costs.MAX_TRIPS) and not open_marks.get():
            account.trips = 0
            self.stop_recording("a loop is too long to unroll")
            if self.is_explaining:
                self.work.flush()
            else:
                self.barrier("a loop is too long to unroll")

    def close_generators(self) -> None:
        """For a call that must change nothing. Nothing that they do is carried out, or reported."""
        was_stopped, self.is_stopped, self.recording = self.is_stopped, True, None
        self.own.close_generators()
        self.is_stopped = was_stopped

    def close(self) -> None:
        """Let go of the user's objects. A generator that outlives the call finds no tracer, and runs as it is."""
        vars(self).update(entry=None, own=LocalObjects(), outside_cells={}, _tensors={}, _generators={}, originals={})
        vars(self).update(recording=None, work=None, effects=None, attempt=None, followers=[], journals=None)

    # What expressions call, and what the parts of the tracer ask of each other

    def attribute(self, owner: Any, name: str) -> Any:
        return attributes.read(self, owner, name)

    def type_of(self, value: Any) -> Any:
        return attributes.type_of(self, value)

    def truth(self, value: Any) -> bool:
        return operators.truth(self, value)

    def iterate(self, iterable: Any, pattern: Any = None) -> Iterator[Any]:
        return iteration.iterate(self, iterable, pattern)

    def listed(self, iterable: Any) -> list[Any]:
        return iteration.listed(self, iterable)

    def prepare(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        return calls.prepare(self, function, args, kwargs)

    def store_item(self, container: Any, key: Any, value: Any) -> None:
        containers.store_item(self, container, key, value)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if active.get() is not self:  # it has turned plain
            return to_real(function)(*to_real(args), **{name: to_real(x) for name, x in kwargs.items()})
        return self.prepare(function, args, kwargs)()

    def parameter(self, owner: Expr) -> Expr:
        if id(owner) not in self._tensors:
            self._tensors[id(owner)] = owner, self.attribute(owner, "_tensor")
        for journal in self.journals.open:
            journal.used[id(owner)] = owner
        expr: Expr = lift(self, self._tensors[id(owner)][1])
        return expr

    def note_write(self, base: Expr) -> None:
        self.work.memories.note_write(base)
        self.attempt.journal.append((base, base._node))
        if self.journals.open and (memory := self.work.memories.of(base)):
            for owner in [owner for owner, tensor in self._tensors.values() if tensor is memory.owner]:
                self.journals.note_write(owner, memory.owner, base._node)

    def write_count(self, owner: Expr) -> int:
        return self.work.memories.write_counts[id(cast(Any, owner)._tensor)]

    def require(
        self, holds: Callable[[], Expr], error: ExprcError, checked_by: Node | None, indices: Indices | None
    ) -> None:
        if self.attempt is not None:
            self.attempt.requirements.append(Requirement(holds, error, checked_by, indices))

    def trusts_indices(self) -> bool:
        return self.attempt is not None and self.attempt.stays_in_range()

    def call_back(self, function: Callable[..., Any], *arrays: Expr) -> Any:
        result = self.call(function, *[self.work.new_lazy(x, is_dsl=True, is_dense=True) for x in arrays])
        expressions = tree_map(
            lambda x: self._lifted(x) if self.takes_for_array(x) else x, tree_map(unwrap_computed, result)
        )
        if arrays:
            self.work.forget_cotangents()
        return expressions

    def engine_so_far(self) -> ComputeEngine | None:
        return self._engine if self.gives_tensors or self._tensors else None


class _Recorded:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def __enter__(self) -> Recording:
        return self._tracer.recording or cast(Recording, self)

    def __getattr__(self, name: str) -> NoReturn:
        raise Unrecordable("nothing is being recorded")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Unrecordable):
            self._tracer.stop_recording(error.args[0])
        return isinstance(error, Unrecordable)
