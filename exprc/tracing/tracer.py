"""Defines the `Tracer`, which holds the state of one rerun: one call of a jitted function whose own Python runs.

The rewritten function's hooks find the tracer in the context variable `active`, and the other modules of this package
take it as their first argument. Its own methods are the changes of state that they all share: adding a guard, ending
the recording, refusing the call, making a barrier, and turning plain.
"""

from __future__ import annotations

import ast
import copy
import operator
import types
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, cast

from exprc.array.differentiating import open_marks
from exprc.array.expr import Expr
from exprc.array.protocol import Indices, active
from exprc.config import plan_collectors
from exprc.engines.cpu.engine import shared_engine
from exprc.engines.engine import ComputeEngine
from exprc.engines.records import Device
from exprc.engines.runner import runner_of
from exprc.engines.tensor import Tensor
from exprc.errors import ArgumentError, DTypeError, ExprcError
from exprc.interop import foreign
from exprc.ir.graph.nodes import Node
from exprc.tracing import costs, errstate, frames
from exprc.tracing.costs import Costs
from exprc.tracing.effects import Effects
from exprc.tracing.frames import SourceLine
from exprc.tracing.host_calls import libraries
from exprc.tracing.pending import concretization
from exprc.tracing.pending.dask_results import depends_on_dask
from exprc.tracing.pending.expectations import Expectations
from exprc.tracing.pending.lifting import lift, lift_after_writes
from exprc.tracing.pending.requirements import Requirement
from exprc.tracing.pending.work import PendingWork
from exprc.tracing.python import attributes, calls, classes, containers, iteration, operators
from exprc.tracing.replay.number_tape import NumberTape
from exprc.tracing.replay.recording import Recording, RecordingBlock
from exprc.tracing.replay.sources import Unrecordable
from exprc.tracing.rollback import Journals
from exprc.tracing.values.introspection import name_of
from exprc.tracing.values.local_objects import LocalObjects
from exprc.tracing.values.proxies import LazyArray, ReplayConstant, is_array, to_real, tree_map, unwrap_computed

if TYPE_CHECKING:
    from exprc.engines.report import Report
    from exprc.tracing.array_calls.array_call import ArrayCall
    from exprc.tracing.array_loops.trips import Trip
    from exprc.tracing.profiling.profiler import Profiler
    from exprc.tracing.sizes.symbols import Symbols


class Reason(NamedTuple):
    """Why a call is not at the level above, and at which line of the user's code that showed."""

    text: str
    line: SourceLine | None


class StopTracing(BaseException):
    """Ends a call that must change nothing. It is no `Exception`, so that the user's handlers let it pass."""


class TraceOptions(NamedTuple):
    """The function and its arguments settle these options before the call starts."""

    engine: ComputeEngine | None
    # The function's recordings share this table of the integers that they have read. See `Guards`.
    integers: dict[str, Any]
    expectations: Expectations  # They share this too.
    fullgraph: bool = False  # the call is refused unless it can be replayed
    must_replay: bool = False  # the function has `fullgraph`, even if this is the dry run of `explain`
    always_compiles: bool = False  # `EXPRC_JIT=always` is set
    needs_kernels: bool = False  # it has tensors, Dask arrays or narrow floats, or takes a gradient
    is_never_plain: bool = False  # the function is marked with `never_plain`
    gives_tensors: bool = False  # an argument is a tensor, so the results are tensors too
    dask_ids: frozenset[int] = frozenset()  # the identities of the Dask arrays among the arguments
    has_foreign: bool = False  # an argument is an array of pandas, xarray, PyTorch or JAX
    # A dry run changes nothing outside the call, and stops at the first barrier. `explain` and `fullgraph` make one.
    is_dry_run: bool = False
    reports_kernels: bool = False
    profiler: Profiler | None = None  # The dry run of `profile` has one.


class Tracer:
    """A Tracer holds the state of one rerun."""

    def __init__(self, options: TraceOptions) -> None:
        self.options = options
        self.gives_tensors = options.gives_tensors
        self.fullgraph = options.fullgraph
        self.is_dry_run = options.is_dry_run
        self.has_dask = bool(options.dask_ids)
        # These two may change when the call meets a tensor that is no argument.
        self._engine = options.engine
        self.needs_kernels = options.needs_kernels

        # These are its parts.
        self.local_objects = LocalObjects()
        self.costs = Costs()
        self.tape = NumberTape(self)
        self.work = PendingWork(self)
        self.effects = Effects(self)
        self.journals = Journals(self)
        self.sizes: Symbols | None = None  # Only a `SizedTracer` has these.
        # The recording is None once the call has done something that a replay could not.
        self.recording: Recording | None = Recording(self.tape, self.local_objects, options.integers)

        # These say how the call has fared.
        self.reason: Reason | None = None  # why it cannot be replayed
        self.plain_reason: Reason | None = None  # why it has turned plain
        self.refusal: ExprcError | None = None  # the error that it must end with
        self.is_stopped = False  # `StopTracing` has been raised
        self.has_run_unseen_code = self.has_rolled_loop = False
        # These say why loops were not rolled. Each is under its instrumented code, and its first and last line.
        self._unrolled: dict[tuple[types.CodeType, int, int], Reason] = {}

        # These say where the call is.
        self.entry: types.FrameType | None = None  # the frame that calls the function, while that runs
        self.errstate_at_entry = errstate.current()
        # If the call ends without a replay, this may make later ones take another way, and returns whether it has.
        self.take_second_choice: Callable[[Tracer], bool] | None = None
        self.outermost: Any = None  # the jitted function, until a function is entered
        self.try_depth = 0  # how many `try` and `with` statements it is inside
        self.body_depth = 0  # how many loop bodies are being built around it
        self.trip: Trip | None = None  # the trip of a loop that is being traced speculatively
        self.array_call: ArrayCall | None = None  # the array operation whose formula is being built
        self.last_line: SourceLine | None = None  # the line of the latest array operation

        # These are for `explain` and `profile`.
        self.profiler = options.profiler
        self.host_steps: list[tuple[str, SourceLine | None]] = []
        self.reports: list[Report] | None = [] if options.reports_kernels else None

        # The calls of functions marked with `follows` wait here until the end.
        self.final_calls: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = []
        # These tables are by identity, and each entry holds its key's object so that the identity is not used again.
        # A cell from outside comes with a function that closes over it, and with its position in that closure.
        self.outside_cells: dict[int, tuple[types.CellType, Any, int]] = {}
        self._parameter_tensors: dict[int, tuple[Expr, Tensor]] = {}
        self._generator_copies: dict[int, tuple[Any, Any]] = {}
        self._original_tuples = self.recording.guards.original_tuples

    def line(self) -> SourceLine | None:
        """Return the line of the user's code that is running."""
        return frames.user_line(self.entry)

    def close_generators(self) -> None:
        """Close the generators of a dry run. Nothing that their `finally` blocks do is carried out or reported."""
        was_stopped = self.is_stopped
        self.is_stopped, self.recording = True, None
        self.local_objects.close_generators()
        self.is_stopped = was_stopped

    def close(self) -> None:
        """Let go of the user's objects. A generator that outlives the call finds no tracer, and runs as it is."""
        self.entry = self.recording = self.array_call = self.outermost = None
        self.local_objects, self.final_calls = LocalObjects(), []
        self.outside_cells, self._parameter_tensors, self._generator_copies, self._original_tuples = {}, {}, {}, {}
        vars(self).update(work=None, effects=None, journals=None)  # their types hold only for an open tracer

    # The engine and its arrays

    def engine(self) -> ComputeEngine:
        return self._engine or shared_engine()

    def note_tensor(self, tensor: Tensor) -> None:
        """Note that the call reads a tensor. The first one settles the engine, unless that was given."""
        self._engine = self._engine or tensor.engine
        self.needs_kernels = True

    def is_parameter(self, base: Expr) -> bool:
        """Return whether the expression stands for the tensor of a layer's parameter or buffer."""
        array = self.work.inputs.of(base)
        return array is not None and any(tensor is array.owner for _, tensor in self._parameter_tensors.values())

    def is_on_another_engine(self, array: Any) -> bool:
        return type(array) is Tensor and self._engine not in (None, array.engine)

    def has_no_data(self) -> bool:
        """Return whether the engine only plans, as it does to precompile, so that its arrays' values are made up."""
        return not runner_of(self.engine()).backend.has_data

    def takes_for_array(self, value: Any) -> bool:
        """Return whether the value can be an array operand of pending work."""
        return is_array(value) or self.is_foreign(value)

    def is_foreign(self, value: Any) -> bool:
        """Return whether the value is another library's array that the call may fuse."""
        return (self.options.has_foreign and libraries.library_of(value) is not None) or self.is_dask_array(value)

    def is_dask_array(self, value: Any) -> bool:
        return self.has_dask and foreign.is_dask_array(value)

    def stands_for_dask(self, value: Any) -> bool:
        """Return whether it is a Dask array, or a lazy one that will be. What has no formula is then left to Dask."""
        if self.has_dask and type(value) is LazyArray and value._value is None:
            return isinstance(value._expr, Expr) and depends_on_dask(value._expr._node)
        return self.is_dask_array(to_real(value))

    def real(self, value: Any) -> Any:
        """Return what `to_real` does, but give a tuple from outside its own identity back."""
        if id(value) in self._original_tuples:
            return self._original_tuples[id(value)][0]
        if type(value) is tuple and self._original_tuples:
            items = tuple(map(self.real, value))
            return value if all(map(operator.is_, items, value)) else items
        return to_real(value)

    # Recording

    def recorded(self) -> RecordingBlock:
        """Return a context manager for a block that adds to the recording, and is skipped if there is none."""
        return RecordingBlock(self)

    def observe(self, value: Any, source: str, *parts: Any) -> Any:
        """Guard a value from outside, and return what the traced code is to see in its place.

        A replay reads the value from `source`, in which each `{}` stands for the source of one of the parts.
        """
        if (recording := self.recording) is None:
            return value
        try:
            return recording.guards.read(value, source.format(*map(recording.sources.of, parts)))
        except Unrecordable as failure:
            why = failure.args[0]
        self.stop_recording(why)
        return value

    def guard(self, condition: str, *parts: Any) -> None:
        """Add a guard. Each `{}` in the condition stands for the source of one of the parts."""
        if self.recording:
            with self.recorded() as recording:
                recording.guards.add(condition.format(*map(recording.sources.of, parts)))

    def guard_identity(self, value: Any) -> None:
        """Guard that a value from outside is this very object, without keeping it alive."""
        try:
            self.guard("{} is {}()", value, ReplayConstant(weakref.ref(value)))
        except TypeError:
            self.stop_recording(f"it depends on the identity of a {type(value).__name__}")

    def check_known(self, value: Any) -> None:
        """End the recording unless the value has a source."""
        if self.recording and not self.recording.sources.variable_of(value):
            with self.recorded() as recording:
                recording.sources.of(value)

    def stop_recording(self, why: str) -> None:
        """Go on as a mere rerun, or refuse the call under `fullgraph`. The user reads `why` after "because"."""
        if self.recording is None:
            return
        if self.trip is not None:
            self.trip.refuse(why, is_about_replay=True)
        self.recording = None
        self.reason = self._reason_here(why)
        if self.fullgraph:
            where = f" at {self.reason.line}" if self.reason.line else ""
            self.refusal = ArgumentError(
                "not-replayable", f"with fullgraph=True the whole function must replay, but{where} {self.reason.text}."
            )
            self._stop()

    def leave_trip(self, why: str) -> None:
        """End the speculative trace of a loop's body, if one is running, before something that could not be undone."""
        if self.trip is not None:
            self.trip.refuse(why)

    def note_unrolled(
        self, code: types.CodeType, loop: ast.stmt, why: str, line: SourceLine, replaces: bool = False
    ) -> None:
        """Note why a loop of this instrumented code is traced trip by trip, in case that holds the call back.

        The first reason for a loop stays, unless a later one `replaces` it.
        """
        key = code, loop.lineno, loop.end_lineno or loop.lineno
        if replaces or key not in self._unrolled:
            self._unrolled[key] = Reason(why, line)

    def note_rolled(self, code: types.CodeType, loop: ast.stmt) -> None:
        """Forget why a loop could not be rolled in one way, since it has been in another."""
        self._unrolled.pop((code, loop.lineno, loop.end_lineno or loop.lineno), None)

    def _reason_here(self, why: str) -> Reason:
        """Return the reason at the running line. Inside a loop that could not be rolled, it says why that was too."""
        for code, number in frames.running_lines(self.entry) if self._unrolled else ():
            for (loop_code, first, last), cause in reversed(self._unrolled.items()):
                if loop_code is code and first <= number <= last:
                    why = f"{why} (the loop is not compiled, since at {cause.line} {cause.text})"
                    return Reason(why, self.line())
        return Reason(why, self.line() or self.last_line)

    def abandon_recording(self) -> None:
        """End the recording of a call that is about to raise. `fullgraph` refuses it only if it may handle that."""
        self.leave_trip("it raises an exception")
        if self.try_depth:
            self.stop_recording("it raises an exception inside `try` or `with`")
        self.reason = self.reason or Reason("NumPy takes an operation that exprc does not", self.line())
        self.recording = None

    def note_host_step(self, function: Any) -> None:
        """Count the cost of a host step, and list it for `explain`."""
        self.costs.spent += costs.OPERATION
        self.costs.unrolled += 1
        self.costs.in_numpy += costs.PLAIN_OPERATION
        if self.is_dry_run:
            self.host_steps.append((name_of(function), self.line()))

    def copy_of_generator(self, generator: Any) -> Any:
        """Return the copy of a random generator that a dry run draws from."""
        return self._generator_copies.setdefault(id(generator), (generator, copy.deepcopy(generator)))[1]

    # Refusing

    def refuse(self, error: ExprcError) -> NoReturn:
        """Raise an error that the undecorated function would not. It ends the call even if the function catches it."""
        self.leave_trip(error.message.partition(". ")[0].rstrip("."))
        self.refusal = self.refusal or error
        self.recording = None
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
        where = "a Dask array has no values until it is computed" if self.has_dask else "a scan has no data"
        self.refuse(DTypeError("data-dependent", f"{why}, and {where}."))

    def _stop(self) -> NoReturn:
        self.is_stopped = True
        raise StopTracing

    # Barriers and unseen code

    def barrier(self, why: str, *operands: Any) -> None:
        """Make a *barrier*: bring the world into the state that the undecorated function would have left by now.

        The pending work is flushed, the deferred stores are made, and real values replace the proxies in local objects
        and in variables. The operands are what unseen code is about to get. The recording ends, and a dry run stops.
        """
        self.leave_trip(why)
        self.stop_recording(why)
        if self.is_dry_run or self.is_stopped:
            self._stop()
        given = self.local_objects.arrays_in(operands)
        stored = self.local_objects.arrays_in(self.effects.values())
        concretization.check_has_values(self, [array for array in given if not self.stands_for_dask(array)], why)
        if open_marks.get():
            concretization.check_has_values(self, stored, f"it is stored outside the function, and then {why}")
        self.costs.spent += costs.BARRIER
        self.work.flush(given + stored, before_unseen_code=True)
        self.make_real()
        frames.make_variables_real(self.entry)

    def make_real(self) -> None:
        """After a flush, replace the proxies in the local objects, and make the deferred stores."""
        self.local_objects.make_real()
        if self.effects.drop_uncomputed() and self.refusal is None:
            self.refusal = ArgumentError(
                "traced-value", "a gradient inside `backward` has no values, so it cannot be stored outside."
            )
        self.effects.apply()
        self._parameter_tensors.clear()
        if not self.needs_kernels:  # otherwise they may still hold lazy arrays
            self.local_objects.release()

    def suspend(self, why: str, *operands: Any) -> None:
        """Make a barrier, and switch the hooks off for unseen code that is about to get these operands."""
        self.barrier(why, *operands)
        self.has_run_unseen_code = True
        active.set(None)

    def resume(self) -> None:
        """Switch the hooks on again, unless the call has turned plain, or the unseen code has changed `np.errstate`."""
        if self.plain_reason is None and errstate.raises() and self.can_be_plain():
            self.plain_reason = Reason("np.errstate asks for floating-point errors", self.line())
            self.local_objects.is_closed = True
        if self.plain_reason is None and self.entry is not None:
            active.set(self)

    def run_unseen(self, why: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call unseen code on real values, after a barrier."""
        self.suspend(why, function, *args, *kwargs.values())
        try:
            real_kwargs = {name: self.real(value) for name, value in kwargs.items()}
            return self.real(function)(*map(self.real, args), **real_kwargs)
        finally:
            self.resume()

    # Turning plain

    def can_be_plain(self) -> bool:
        """Return whether the rest of the call would be right if it ran plain."""
        if self.options.is_never_plain or self.body_depth:
            return False
        return not (self.gives_tensors or self.has_dask or open_marks.get() or self.has_no_data())

    def may_be_plain(self) -> bool:
        """Return whether plain may be chosen merely because it is cheaper."""
        if self.needs_kernels or self.options.always_compiles or self.fullgraph or plan_collectors:
            return False
        return self.engine().device() is Device.CPU and not runner_of(self.engine()).backend.store.strict

    def may_use_numpy(self) -> bool:
        """Return whether NumPy may do pending work that kernels could, because it is cheaper."""
        return not self.is_dry_run and (self.plain_reason is not None or self.may_be_plain())

    def turn_plain(self, why: str) -> None:
        """Run the rest of the call on real arrays."""
        self.leave_trip(why)
        self.stop_recording(why)
        self.plain_reason = self._reason_here(why)
        self.suspend(why)
        self.local_objects.is_closed = True

    # Python's semantics. They are mutually recursive, so their modules and those below them reach them through here.

    def attribute(self, owner: Any, name: str) -> Any:
        return attributes.read(self, owner, name)

    def type_of(self, value: Any) -> Any:
        return classes.type_of(value)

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
        """Call the function as the traced code would."""
        if active.get() is not self:  # the call has turned plain
            return to_real(function)(*to_real(args), **{name: to_real(value) for name, value in kwargs.items()})
        return self.prepare(function, args, kwargs)()

    # What expressions need from a tracer. The protocol of the same name in `exprc.array` describes each method.

    def parameter(self, owner: Expr) -> Expr:
        if id(owner) not in self._parameter_tensors:
            self._parameter_tensors[id(owner)] = owner, self.attribute(owner, "_tensor")
        for journal in self.journals.open:
            journal.used[id(owner)] = owner
        expr: Expr = lift(self, self._parameter_tensors[id(owner)][1])
        return expr

    def note_write(self, base: Expr) -> None:
        self.work.inputs.note_write(base)
        if self.trip is not None:
            self.trip.checkpoint.note_write(base)
        cast("ArrayCall", self.array_call).writes.append((base, base._node))
        if self.journals.open and (target := self.work.inputs.of(base)):
            for owner, tensor in [*self._parameter_tensors.values()]:
                if tensor is target.owner:
                    self.journals.note_write(owner, tensor, base._node)

    def write_count(self, owner: Expr) -> int:
        return self.work.inputs.write_counts[id(cast(Any, owner)._tensor)]

    def require(
        self, holds: Callable[[], Expr], error: ExprcError, checked_by: Node | None, indices: Indices | None
    ) -> None:
        if self.array_call is not None:
            self.array_call.requirements.append(Requirement(holds, error, checked_by, indices))

    def trusts_indices(self) -> bool:
        return self.array_call is not None and self.array_call.stays_in_range()

    def call_back(self, function: Callable[..., Any], *arrays: Expr) -> Any:
        def as_expression(value: Any) -> Any:
            return lift_after_writes(self, value) if self.takes_for_array(value) else value

        result = self.call(function, *[self.work.new_lazy(array, is_dsl=True, is_dense=True) for array in arrays])
        expressions = tree_map(as_expression, tree_map(unwrap_computed, result))
        if arrays:
            self.work.forget_cotangents()
        return expressions

    def call_body(self, function: Callable[..., Any], *arrays: Expr) -> Any:
        self.needs_kernels = True  # The call must not turn plain while it holds arrays that have no values.
        first_number = self.work.next_number()
        self.body_depth += 1
        try:
            return self.call_back(function, *arrays)
        finally:
            self.body_depth -= 1
            self.work.forget_placeholders(first_number)

    def engine_so_far(self) -> ComputeEngine | None:
        return self._engine if self.gives_tensors or self._parameter_tensors else None
