"""The runner takes a graph to its results. It checks the arguments, plans the graph once, and caches its executable.

The cache's key is the graph's structure, without the values of its leaves. Each executable checks for itself whether it
was made for the layout of its arguments, so a call tries those under its key in turn.

Here a *value* is what a leaf holds: a tensor, a NumPy array or a number. An *argument* is that value as an executable
takes it. A *destination* is the number of the argument that receives a root, or None if the root is a new array.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from exprc.config import Settings, plan_collectors
from exprc.engines.backend import Backend, Executable
from exprc.engines.frozen.binding import Binder, Folds
from exprc.engines.frozen.storage import FrozenStorage, refuse_write
from exprc.engines.precision import TierChoice, choose_tiers, with_precision_trace
from exprc.engines.records import Device
from exprc.engines.tensor import Tensor, plain_array
from exprc.errors import ArgumentError, DeviceError, DTypeError, ShapeError
from exprc.ir.graph.dtypes import DType
from exprc.ir.graph.nodes import Node, check_size, signature
from exprc.ir.graph.tensor_types import dense_strides
from exprc.ir.program import Block, Call, Layout, Plan, Program
from exprc.passes.driver import make_program
from exprc.passes.frozen.specialising import specialise
from exprc.support.caches import BoundedCache

if TYPE_CHECKING:
    from exprc.engines.engine import ComputeEngine

GraphKey: TypeAlias = tuple[Any, ...]

MAX_GRAPHS = 1024
# A replay holds its own executable, which is freed with the function. The engine keeps the latest few as well, so that
# a function which is made anew for each call, as in `grad(loss)(x)`, is not planned each time.
MAX_REPLAYED_GRAPHS = 32
MAX_LAYOUTS = 16  # One graph has up to this many executables, which differ in their arguments' strides or overlap.


class BoundCall(NamedTuple):
    """This is a call whose graph reads prepared arrays in the place of its frozen arguments."""

    binder: Binder
    roots: list[Node]
    leaves: list[Node]
    arguments: list[Any]  # This has None for each prepared array until `binder` has made it.
    destinations: list[int | None]


class Runner:
    """Each engine has a runner, which `runner_of` returns. The rest of exprc reaches the backend through it."""

    fuses_loops = True  # A loop whose step is elementwise becomes one kernel.

    def __init__(self, engine: ComputeEngine, backend: Backend, settings: Settings) -> None:
        self.engine = engine
        self.backend = backend
        self._settings = settings
        # A plan that depends on sizes may need kernels that no registry has.
        self.plans_by_size = not settings.strict
        self._executables: BoundedCache[GraphKey, list[Executable]] = BoundedCache(MAX_GRAPHS)
        self._replayed_executables: BoundedCache[GraphKey, list[Executable]] = BoundedCache(MAX_REPLAYED_GRAPHS)
        self._folds = Folds(backend, functools.partial(Tensor, engine), self.compute)

    def compute(self, roots: Sequence[Node], outs: Sequence[Node] = ()) -> Any:
        """Compute the roots, and return their storages as an executable does: None, one, or a tuple.

        With `outs`, which has an input node for each root, the roots are written there. This is the warm path, so it
        first offers the values to the cached executables as they are, and leaves all checks to those.
        """
        description, leaves = signature([*roots, *outs] if outs else roots)
        key = (len(outs), *description)
        engine = self.engine
        values = [
            value._storage if type(value := leaf.value) is Tensor and value._engine is engine else value
            for leaf in leaves
        ]
        for executable in self._executables.get(key, ()):
            result = executable(*values)
            if type(result) is not int:
                return result
            if result:
                raise self.backend.error(result)
        return self._compute_slowly(key, roots, outs, leaves)

    def _compute_slowly(self, key: GraphKey, roots: Sequence[Node], outs: Sequence[Node], leaves: list[Node]) -> Any:
        """Do the work of `compute` for a new graph or layout, and for arrays that the backend must first convert."""
        values = [leaf.value for leaf in leaves]
        numbers = {id(value): number for number, value in enumerate(values)}
        written = [numbers[id(out.value)] for out in outs]
        destinations: Sequence[int | None] = written or [None] * len(roots)
        _, arguments, result = self.launch(key, roots, leaves, values, destinations)
        return self.finish(result, values, arguments, written)

    def launch(
        self,
        key: GraphKey,
        roots: Sequence[Node],
        leaves: Sequence[Node],
        values: Sequence[Any],
        destinations: Sequence[int | None],
        for_replay: bool = False,
    ) -> tuple[Executable, list[Any], Any]:
        """Run the executable for `key` that takes these values, loading one if need be.

        Return the executable, its arguments and its result, which is yet to be passed to `finish`.
        """
        arguments = [self.argument(value) for value in values]
        for number in destinations:
            if number is not None:
                self.check_writable(arguments[number] if isinstance(values[number], Tensor) else values[number])
        cache = self._replayed_executables if for_replay else self._executables
        known = cache.get(key, [])
        for executable in known:
            result = executable(*arguments)
            is_refused = type(result) is int and result == 0
            if not is_refused:
                return executable, arguments, result
        check_size(len(leaves))
        if call := self.prepared_call(roots, leaves, arguments, destinations):
            executable = call.binder.around(self.load(call.roots, call.leaves, call.arguments, call.destinations))
        else:
            executable = self.load(roots, leaves, arguments, destinations)
        cache.keep(key, [executable, *known[: MAX_LAYOUTS - 1]])
        return executable, arguments, executable(*arguments)

    def argument(self, value: Any) -> Any:
        """Return a leaf's value as executables take it, after checking that this engine can use it."""
        if type(value) in (float, int):
            return value
        if isinstance(value, np.ndarray):
            return self.backend.adopt(plain_array(value))
        if not isinstance(value, Tensor):
            raise ArgumentError(
                "traced-value",
                "this expression holds a value that has no data outside the jitted call that made it.",
            )
        if value.engine is not self.engine:
            raise DeviceError(
                "wrong-engine",
                f"a tensor of shape {value.shape} belongs to another engine, {value.engine!r}. "
                "Move it with engine.from_matrix(np.asarray(tensor)).",
            )
        return value._storage

    def check_writable(self, storage: Any) -> None:
        """Raise an error unless a tensor's storage, or a NumPy array, can be written."""
        refuse_write(storage)
        self.backend.check_writable(storage)

    def bound_call(
        self,
        roots: Sequence[Node],
        leaves: Sequence[Node],
        arguments: Sequence[Any],
        destinations: Sequence[int | None],
    ) -> BoundCall | None:
        """Return the call as it is to be planned if it has frozen arguments, and else None. This touches no data."""
        frozen = {number: x.contents.panels for number, x in enumerate(arguments) if type(x) is FrozenStorage}
        if not frozen:
            return None
        by_size = self.plans_by_size and not plan_collectors
        prepares = by_size and all(arguments[number].is_prepared for number in frozen)
        panel_width = self.backend.panel_width if prepares else None
        graph = specialise(roots, leaves, frozen, panel_width, by_size and self.backend.device is not Device.GPU)
        binder = Binder(self.backend, self._folds, arguments, graph.prepared)
        passed = binder.passed_numbers
        new_arguments = [*[arguments[number] for number in passed], *[None] * len(graph.prepared)]
        new_destinations = [None if number is None else passed.index(number) for number in destinations]
        return BoundCall(binder, graph.roots, graph.leaves, new_arguments, new_destinations)

    def prepared_call(
        self,
        roots: Sequence[Node],
        leaves: Sequence[Node],
        arguments: Sequence[Any],
        destinations: Sequence[int | None],
    ) -> BoundCall | None:
        """Return what `bound_call` does, with the prepared arrays made and among its arguments."""
        while call := self.bound_call(roots, leaves, arguments, destinations):
            # This fails only if another thread has just laid an array out.
            if (bound := call.binder.bound(arguments)) is not None:
                return call._replace(arguments=bound)
        return None

    def finish(self, result: Any, values: Sequence[Any], arguments: Sequence[Any], destinations: Sequence[int]) -> Any:
        """Return an executable's result, or raise its error.

        If it wrote to the backend's copy of a NumPy array, that is first copied back into the array.
        """
        if type(result) is int:
            raise self.backend.error(result)
        for number in destinations:
            if isinstance(values[number], np.ndarray) and arguments[number] is not values[number]:
                written = self.backend.download(arguments[number])
                if not np.may_share_memory(written, values[number]):
                    values[number][...] = written
        return result

    def plan(
        self,
        roots: Sequence[Node],
        leaves: Sequence[Node],
        arguments: Sequence[Any],
        destinations: Sequence[int | None],
    ) -> Plan | Program:
        """Run the passes, and return a plan or a program for arguments that are laid out and overlap as these do."""
        if call := self.bound_call(roots, leaves, arguments, destinations):
            _, roots, leaves, arguments, destinations = call
        described = [self.described(leaf, argument) for leaf, argument in zip(leaves, arguments, strict=True)]
        written = [number for number in destinations if number is not None]
        overlaps = self.overlaps(described, arguments, written)
        is_written_twice = len(set(written)) < len(written)
        if is_written_twice or any(other in written for _, other in overlaps):
            raise ArgumentError("outputs-overlap", "two of the arrays to write share memory. Give each its own.")
        return self.plan_for(roots, leaves, Call(tuple(described), tuple(destinations), overlaps))

    def plan_for(self, roots: Sequence[Node], leaves: Sequence[Node], call: Call) -> Plan | Program:
        return make_program(
            roots,
            leaves,
            call,
            by_size=self.plans_by_size and not plan_collectors,
            paged=self.backend.device is Device.GPU,
            fuses_loops=self.fuses_loops,
            panel_width=self.backend.panel_width if self.backend.device is Device.CPU else None,
            print_passes="passes" in self._settings.debug,
        )

    @property
    def can_plan_sizes(self) -> bool:
        """Whether a sized plan may stand in for `load`, which prints and collects what the settings ask for."""
        is_watched = set(self._settings.debug) - {"validate"} or self._settings.precision_trace or plan_collectors
        return type(self) is Runner and not is_watched

    def in_best_tiers(self, plan: Plan) -> Plan:
        return choose_tiers(plan, self.backend, self._settings.native_precision)[0]

    def overlaps(
        self, described: Sequence[Layout | DType], arguments: Sequence[Any], written: Sequence[int]
    ) -> dict[tuple[int, int], int]:
        """Return the distance from each written argument to each other array that shares its memory."""
        arrays = [
            number
            for number, each in enumerate(described)
            if isinstance(each, Layout) and arguments[number] is not None
        ]
        overlaps = {}
        for first in written:
            for second in arrays:
                if first == second:
                    continue
                distance = self.backend.distance(arguments[first], arguments[second])
                if distance is not None:
                    overlaps[first, second] = distance
        return overlaps

    def described(self, leaf: Node, argument: Any) -> Layout | DType:
        """Describe an argument as `Call` does: an array by its layout, and a scalar by its 64-bit dtype."""
        if not leaf.typed.is_input:
            return leaf.dtype.widest
        if argument is None:  # It is a prepared array.
            return Layout(leaf.dtype, leaf.shape, dense_strides(leaf.shape))
        layout = self.backend.layout(argument)
        if (layout.shape, layout.dtype) != (leaf.shape, leaf.dtype):
            raise ShapeError(
                "leaf-changed", f"an array's shape or dtype has changed since it became a {leaf.shape} leaf."
            )
        return layout

    def load(
        self,
        roots: Sequence[Node],
        leaves: Sequence[Node],
        arguments: Sequence[Any],
        destinations: Sequence[int | None],
    ) -> Executable:
        """Plan the graph and have the backend load it, with whatever printing the settings ask for."""
        plan = self.plan(roots, leaves, arguments, destinations)
        settings, backend = self._settings, self.backend
        choices: list[TierChoice] = []

        def in_best_tiers(each: Plan) -> Plan:
            for collected in plan_collectors:
                collected.append(each)
            each, chosen = choose_tiers(each, backend, settings.native_precision)
            choices.extend(chosen)
            return each

        if isinstance(plan, Program):
            plan = plan.with_plans(in_best_tiers)
            executable = backend.load_program(plan, arguments, self._load_block)
        else:
            plan = in_best_tiers(plan)
            executable = backend.load(plan, arguments)
        if choices and settings.precision_trace:
            executable = with_precision_trace(executable, choices, backend.store.origins)
        if settings.debug:
            from exprc.engines.debugging import instrumented  # This is late because only debugging needs it.

            executable = instrumented(executable, settings.debug, backend, plan, roots, leaves)
        return executable

    def _load_block(self, block: Block, arguments: Sequence[Any]) -> Executable:
        return self.backend.load(block.plan, arguments)


def runner_of(engine: ComputeEngine) -> Runner:
    """Return an engine's runner. This also checks that what a user has passed is an engine."""
    try:
        return engine._runner
    except AttributeError:
        raise DTypeError("not-an-engine", f"expected an engine such as CpuEngine(), not {engine!r}.") from None


def storages(result: Any) -> tuple[Any, ...]:
    """Return the new arrays in an executable's result, as a tuple however many there are."""
    if result is None:
        return ()
    return result if type(result) is tuple else (result,)
