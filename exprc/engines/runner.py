"""Runs graphs on a backend: checks the arguments, plans once, and replays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.config import Settings, plan_collectors
from exprc.engines.backend import Backend, Executable
from exprc.engines.debugging import instrumented
from exprc.engines.precision import choose_tiers, with_precision_trace
from exprc.engines.records import Device
from exprc.engines.tensor import Tensor, plain_array
from exprc.errors import ArgumentError, DeviceError, DTypeError, ShapeError
from exprc.ir.graph.nodes import Node, check_size, signature
from exprc.ir.program import Call, Layout, Plan
from exprc.passes.driver import make_plan
from exprc.support.caches import BoundedCache

if TYPE_CHECKING:
    from exprc.engines.engine import ComputeEngine

MAX_GRAPHS = 1024
# A replay holds its own program, which goes with the function. The engine keeps the latest few as well, so that a
# function which is made anew for each call, as in `grad(loss)(x)`, is not planned each time.
MAX_REPLAYED_GRAPHS = 32
MAX_LAYOUTS = 16  # programs for one graph, which differ in their arguments' strides or overlap


class Runner:
    def __init__(self, engine: ComputeEngine, backend: Backend, settings: Settings) -> None:
        self.engine = engine
        self.backend = backend
        self._settings = settings
        self._plans_by_size = not settings.strict
        self._programs: BoundedCache[tuple[Any, ...], list[Executable]] = BoundedCache(MAX_GRAPHS)
        self._replayed_programs: BoundedCache[tuple[Any, ...], list[Executable]] = BoundedCache(MAX_REPLAYED_GRAPHS)

    def compute(self, roots: Sequence[Node], outs: Sequence[Node] = ()) -> Any:
        """Gives what a `Executable` does. With `outs`, one input node for each root, the roots are written there."""
        description, leaves = signature([*roots, *outs] if outs else roots)
        key, engine = (len(outs), *description), self.engine
        values = [
            value._storage if type(value := leaf.value) is Tensor and value._engine is engine else value
            for leaf in leaves
        ]
        for program in self._programs.get(key, ()):
            result = program(*values)
            if type(result) is not int:
                return result
            if result:
                raise self.backend.error(result)
        return self._compute_slowly(key, roots, outs, leaves)

    def _compute_slowly(
        self, key: tuple[Any, ...], roots: Sequence[Node], outs: Sequence[Node], leaves: list[Node]
    ) -> Any:
        """For a new graph or layout, and for arrays that the backend must first convert."""
        values = [leaf.value for leaf in leaves]
        numbers = {id(value): number for number, value in enumerate(values)}
        written = [numbers[id(out.value)] for out in outs]
        _, arguments, result = self.launch(key, roots, leaves, values, written or [None] * len(roots))
        return self.finish(result, values, arguments, written)

    def launch(
        self,
        key: tuple[Any, ...],
        roots: Sequence[Node],
        leaves: Sequence[Node],
        values: Sequence[Any],
        destinations: Sequence[int | None],
        for_replay: bool = False,
    ) -> tuple[Executable, list[Any], Any]:
        """Run the program for `key` that takes these values, loading one if need be.

        This gives the program, its arguments and its result, which is yet to be passed to `finish`.
        """
        arguments = [self.argument(value) for value in values]
        self.check_writable(values, [number for number in destinations if number is not None])
        programs = self._replayed_programs if for_replay else self._programs
        known = programs.get(key, [])
        for program in known:
            if (result := program(*arguments)).__class__ is not int or result:
                return program, arguments, result
        check_size(len(leaves))
        program = self.load(roots, leaves, arguments, destinations)
        programs.keep(key, [program, *known[: MAX_LAYOUTS - 1]])
        return program, arguments, program(*arguments)

    def argument(self, value: Any) -> Any:
        """A leaf's value as programs take it."""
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

    def check_writable(self, values: Sequence[Any], destinations: Sequence[int]) -> None:
        for number in destinations:
            value = values[number]
            self.backend.check_writable(value._storage if isinstance(value, Tensor) else value)

    def finish(self, result: Any, values: Sequence[Any], arguments: Sequence[Any], destinations: Sequence[int]) -> Any:
        """Raise a program's error, or else copy what it wrote back into the arrays that it got copies of."""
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
    ) -> Plan:
        described = [self._described(leaf, argument) for leaf, argument in zip(leaves, arguments, strict=True)]
        arrays = [number for number, each in enumerate(described) if isinstance(each, Layout)]
        written = [number for number in destinations if number is not None]
        overlaps = {
            (first, second): distance
            for first in written
            for second in arrays
            if first != second and (distance := self.backend.distance(arguments[first], arguments[second])) is not None
        }
        if len(set(written)) < len(written) or not set(written).isdisjoint(second for _, second in overlaps):
            raise ArgumentError("outputs-overlap", "two of the arrays to write share memory. Give each its own.")
        return make_plan(
            roots,
            leaves,
            Call(tuple(described), tuple(destinations), overlaps),
            by_size=self._plans_by_size and not plan_collectors,
            paged=self.backend.device is Device.GPU,
            print_passes="passes" in self._settings.debug,
        )

    def _described(self, leaf: Node, argument: Any) -> Any:
        if not leaf.typed.is_input:
            return leaf.dtype.widest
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
        plan = self.plan(roots, leaves, arguments, destinations)
        for collected in plan_collectors:
            collected.append(plan)
        settings, backend = self._settings, self.backend
        plan, choices = choose_tiers(plan, backend, settings.native_precision)
        program = backend.load(plan, arguments)
        if choices and settings.precision_trace:
            program = with_precision_trace(program, choices, backend.store.origins)
        return instrumented(program, settings.debug, backend, plan, roots, leaves) if settings.debug else program


def runner_of(engine: ComputeEngine) -> Runner:
    try:
        return engine._runner
    except AttributeError:
        raise DTypeError("not-an-engine", f"expected an engine such as CpuEngine(), not {engine!r}.") from None


def storages(result: Any) -> tuple[Any, ...]:
    """The new arrays in a program's result."""
    return () if result is None else result if type(result) is tuple else (result,)
